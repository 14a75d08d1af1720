//! Runs a child command so that its signals and exit status behave as they do without busway.

mod group_signals;

use std::{
    ffi::{OsStr, c_int},
    fs::File,
    io,
    mem::{self, MaybeUninit},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{Child, Command, ExitCode},
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use libc::{SIGCHLD, SIGINT, SIGPIPE, SIGTSTP, sigset_t};
use rustix::process::{self, Signal};

use crate::output::notice;
use group_signals::GroupSignalMonitor;

/// Rust ignores SIGPIPE before `main`; the child must get what our own caller set.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static SAVE_SIGPIPE: extern "C" fn() = {
    extern "C" fn save() {
        // SAFETY: sets what Rust is about to, and installs no handler.
        INHERITED_SIGPIPE.store(unsafe { libc::signal(SIGPIPE, libc::SIG_IGN) }, Relaxed);
    }
    save
};

/// Blocks this process's signals and forwards them to the child. Create it before any thread,
/// because a thread with unblocked signals could receive one.
pub struct SignalForwarder {
    forwarded: sigset_t,
    inherited: sigset_t,
    saw_ctrl_c: bool,
}

impl SignalForwarder {
    pub fn new() -> Self {
        let (mut forwarded, mut inherited) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are locals, and an all-zero set is valid.
        unsafe {
            libc::sigfillset(forwarded.as_mut_ptr());
            // These must stop the whole background job, including this process.
            libc::sigdelset(forwarded.as_mut_ptr(), libc::SIGTTIN);
            libc::sigdelset(forwarded.as_mut_ptr(), libc::SIGTTOU);
            libc::pthread_sigmask(libc::SIG_BLOCK, forwarded.as_ptr(), inherited.as_mut_ptr());
            Self {
                forwarded: forwarded.assume_init(),
                inherited: inherited.assume_init(),
                saw_ctrl_c: false,
            }
        }
    }

    pub fn start(&self, command: &mut Command) -> io::Result<Child> {
        let (mask, us) = (self.inherited, process::getpid());
        // SAFETY: installs no handler. An ignored SIGCHLD would discard the child's status.
        let inherited_sigchld = unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
        // SAFETY: between fork and exec the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                // SIGKILL cannot be forwarded, so the child must die with its parent.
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
        command.spawn()
    }

    /// Returns the child's status, or 128 plus the signal that killed it.
    pub fn wait(&mut self, mut child: Child, keeps_stdout: bool) -> io::Result<u8> {
        let mut monitor = GroupSignalMonitor::new(self.forwarded);
        // Our copies are closed so that the other end of a pipe sees the child close it.
        if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
            let _ = rustix::stdio::dup2_stdin(&null);
            let _ = (!keeps_stdout).then(|| rustix::stdio::dup2_stdout(&null));
        }
        loop {
            // Lower-numbered signals are delivered first, so SIGINT is seen before the SIGCHLD that
            // it caused.
            if self.forward_next(child.id() as libc::pid_t, &mut monitor) == SIGCHLD
                && let Some(status) = child.try_wait()?
            {
                return Ok(
                    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8,
                );
            }
        }
    }

    /// Lets a further Ctrl-C or SIGTERM end this process, for work that goes on after the child.
    pub fn end(&self) {
        // SAFETY: the sets are locals, an all-zero set is empty, and no call waits.
        unsafe {
            let (mut endings, no_time): (sigset_t, libc::timespec) = mem::zeroed();
            libc::sigaddset(&mut endings, SIGINT);
            libc::sigaddset(&mut endings, libc::SIGTERM);
            // The pending ones were meant for the child, so they are discarded.
            while libc::sigtimedwait(&endings, ptr::null_mut(), &no_time) > 0 {}
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &endings, ptr::null_mut());
        }
    }

    /// If Ctrl-C killed the child, this process raises SIGINT too. Only then does a shell stop its
    /// script, and it still reports status 130.
    pub fn repeat_interrupt(&self, status: u8) {
        if self.saw_ctrl_c && c_int::from(status) == 128 + SIGINT {
            take_default_action(SIGINT);
        }
    }

    fn forward_next(&mut self, child: libc::pid_t, monitor: &mut GroupSignalMonitor) -> c_int {
        // SAFETY: all zeros is a valid `siginfo_t`, and the child is not reaped, so its pid is its own.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&self.forwarded, &mut info);
            if signal <= 0 || signal == SIGCHLD {
                return signal;
            }
            self.saw_ctrl_c |= signal == SIGINT && info.si_code == libc::SI_KERNEL;
            // To many programs a second signal means "abort without saving".
            let child_has_it =
                monitor.was_sent_to_group(signal) && libc::getpgid(child) == libc::getpgrp();
            let is_from_child = info.si_code != libc::SI_KERNEL && info.si_pid() == child;
            if !child_has_it && !is_from_child {
                libc::kill(child, signal);
            }
            if signal == SIGTSTP {
                // Stop as well, so that the shell sees the job stop.
                take_default_action(SIGTSTP);
            }
            signal
        }
    }
}

/// Prints why the program did not start, and returns the status that a shell would.
pub fn cannot_start(program: &OsStr, error: &io::Error) -> ExitCode {
    let (fix, status) = match error.kind() {
        io::ErrorKind::NotFound if Path::new(program).is_file() => (
            "If it is here, start it as ./NAME; if it is a script, check its #! line and line endings",
            127,
        ),
        io::ErrorKind::NotFound if program.as_encoded_bytes().contains(&b' ') => {
            ("Give the program and its arguments as separate words, or use `sh -c '...'`", 127)
        }
        io::ErrorKind::NotFound if program.as_encoded_bytes().contains(&b'=') => {
            ("Set variables before `busway`, not after it", 127)
        }
        io::ErrorKind::NotFound => ("Check its spelling and PATH", 127),
        _ => ("Make it executable with `chmod +x`, or name its interpreter first", 126),
    };
    notice(format_args!("cannot run {program:?}: {error}. {fix}."));
    ExitCode::from(status)
}

fn take_default_action(signal: c_int) {
    // SAFETY: the set is a local, and an all-zero set is empty.
    unsafe {
        let mut only = mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &only, ptr::null_mut());
    }
}
