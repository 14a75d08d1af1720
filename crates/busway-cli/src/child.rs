//! Runs a command as if busway were not between it and its caller.

use std::{
    ffi::c_int,
    io,
    mem::{self, MaybeUninit},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::Command,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use libc::{SIGCHLD, SIGPIPE, SIGTSTP, sigset_t};
use rustix::process::{self, Signal};

/// Signals that a terminal sends to the whole foreground group, so to the child as well as to us.
const FROM_TERMINAL: [c_int; 6] =
    [libc::SIGINT, libc::SIGQUIT, SIGTSTP, libc::SIGCONT, libc::SIGWINCH, libc::SIGHUP];

/// Rust ignores SIGPIPE before `main`; the child must get what our own caller set.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: sets what Rust is about to, and installs no handler.
        INHERITED_SIGPIPE.store(unsafe { libc::signal(SIGPIPE, libc::SIG_IGN) }, Relaxed);
    }
    note
};

/// Signals held back from this process, to be passed on. Create it before any thread, or that
/// thread could take one.
pub struct Relay {
    relayed: sigset_t,
    inherited: sigset_t,
}

impl Relay {
    pub fn new() -> Self {
        let (mut relayed, mut inherited) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are locals, and an all-zero set is valid.
        unsafe {
            libc::sigfillset(relayed.as_mut_ptr());
            // These stop a background job as a whole, us included.
            libc::sigdelset(relayed.as_mut_ptr(), libc::SIGTTIN);
            libc::sigdelset(relayed.as_mut_ptr(), libc::SIGTTOU);
            libc::pthread_sigmask(libc::SIG_BLOCK, relayed.as_ptr(), inherited.as_mut_ptr());
            Self { relayed: relayed.assume_init(), inherited: inherited.assume_init() }
        }
    }

    /// Runs the command to its end. Returns its status, or 128 plus the signal that killed it.
    pub fn run(&self, command: &mut Command) -> io::Result<u8> {
        let (mask, us) = (self.inherited, process::getpid());
        // SAFETY: installs no handler. An ignored SIGCHLD would discard the child's status.
        let inherited_sigchld = unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
        // SAFETY: between fork and exec the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                // SIGKILL cannot be relayed.
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
                if process::getppid() != Some(us) {
                    libc::raise(libc::SIGKILL);
                }
                libc::signal(SIGCHLD, inherited_sigchld);
                libc::signal(SIGPIPE, INHERITED_SIGPIPE.load(Relaxed));
                libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
                Ok(())
            });
        }
        let mut child = command.spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(
                    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8,
                );
            }
            self.relay_next(child.id() as libc::pid_t);
        }
    }

    fn relay_next(&self, child: libc::pid_t) {
        // SAFETY: all zeros is a valid `siginfo_t`, and the child is not reaped, so its pid is its own.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&self.relayed, &mut info);
            let child_has_it = match info.si_code {
                // A hang-up goes to the session's leader alone.
                libc::SI_KERNEL if signal == libc::SIGHUP => libc::getsid(0) != libc::getpid(),
                libc::SI_KERNEL => FROM_TERMINAL.contains(&signal),
                _ => info.si_pid() == child,
            };
            if signal > 0 && signal != SIGCHLD && !child_has_it {
                libc::kill(child, signal);
            }
            if signal == SIGTSTP {
                // Stop as well, so that the shell sees the job stop.
                let mut only = self.relayed;
                libc::sigemptyset(&mut only);
                libc::sigaddset(&mut only, SIGTSTP);
                libc::raise(SIGTSTP);
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
                libc::pthread_sigmask(libc::SIG_BLOCK, &only, ptr::null_mut());
            }
        }
    }
}
