//! Tells a signal sent to busway alone from one sent to its whole group, as a terminal, Jupyter or
//! systemd sends it. The kernel does not say, so an idle process in the group stands witness.

use std::{
    ffi::c_int,
    fs,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    ptr, thread,
    time::Duration,
};

/// systemd signals a service's processes one after another.
const GRACE: Duration = Duration::from_millis(10);

pub struct Witness {
    blocked: libc::sigset_t,
    /// `None` where there is no `cat`; every signal then counts as busway's alone.
    process: Option<Child>,
    /// A bit for each signal that a witness got and busway has not yet asked about.
    unclaimed: u64,
}

impl Witness {
    pub fn new(blocked: libc::sigset_t) -> Self {
        let mut witness = Self { blocked, process: None, unclaimed: 0 };
        witness.process = witness.spawn();
        witness
    }

    /// `cat` holds blocked signals where `/proc` shows them, ends when we do, and has a name that
    /// `pkill busway` does not match.
    fn spawn(&self) -> Option<Child> {
        let (mut cat, blocked) = (Command::new("/bin/cat"), self.blocked);
        cat.env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let block = move || {
            // SAFETY: the set is ours.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, ptr::null_mut()) };
            Ok(())
        };
        // SAFETY: between fork and exec the closure makes one system call.
        unsafe { cat.pre_exec(block) }.spawn().ok()
    }

    fn pending(&self) -> Option<u64> {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.process.as_ref()?.id())).ok()?;
        u64::from_str_radix(
            status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?.trim(),
            16,
        )
        .ok()
    }

    pub fn also_got(&mut self, signal: c_int) -> bool {
        let bit = 1 << (signal - 1);
        if (self.unclaimed | self.pending().unwrap_or(0)) & bit == 0 {
            thread::sleep(GRACE);
        }
        if self.pending().unwrap_or(0) != 0 {
            // Nothing clears another process's pending signals, so a new witness takes over.
            let successor = self.spawn();
            self.unclaimed |= self.pending().unwrap_or(0);
            self.dismiss();
            self.process = successor;
        }
        let got_it = self.unclaimed & bit != 0;
        self.unclaimed &= !bit;
        got_it
    }

    fn dismiss(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.dismiss();
    }
}
