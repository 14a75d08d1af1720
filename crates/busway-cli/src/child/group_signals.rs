//! Tells a signal sent to busway alone from one sent to its whole process group, as a terminal,
//! Jupyter or systemd does. The kernel does not report this, so an idle process in the group is
//! checked for the same signal.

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

pub struct GroupSignalMonitor {
    blocked: libc::sigset_t,
    /// It is `None` if `cat` is missing. Every signal then counts as sent to busway alone.
    process: Option<Child>,
    /// It has a bit for each signal that the idle process got and busway has not yet asked about.
    unreported: u64,
}

impl GroupSignalMonitor {
    pub fn new(blocked: libc::sigset_t) -> Self {
        let mut monitor = Self { blocked, process: None, unreported: 0 };
        monitor.process = monitor.spawn();
        monitor
    }

    /// The idle process is `cat`: `/proc` shows its pending signals, it exits when we do, and
    /// `pkill busway` does not match it.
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

    pub fn was_sent_to_group(&mut self, signal: c_int) -> bool {
        let bit = 1 << (signal - 1);
        if (self.unreported | self.pending().unwrap_or(0)) & bit == 0 {
            thread::sleep(GRACE);
        }
        if self.pending().unwrap_or(0) != 0 {
            // Another process's pending signals cannot be cleared, so the process is replaced.
            let replacement = self.spawn();
            self.unreported |= self.pending().unwrap_or(0);
            self.stop_process();
            self.process = replacement;
        }
        let got_it = self.unreported & bit != 0;
        self.unreported &= !bit;
        got_it
    }

    fn stop_process(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}

impl Drop for GroupSignalMonitor {
    fn drop(&mut self) {
        self.stop_process();
    }
}
