//! Reads where a thread is blocked from `/proc`, which does not disturb it.

use std::{fs::File, os::unix::fs::FileExt};

use super::threads::{self, Thread};

#[derive(Clone, Copy)]
pub enum State {
    Running,
    Blocked {
        /// The system call's number, which is negative in a page fault.
        call: i64,
        stack_pointer: u64,
        instruction: u64,
    },
}

impl State {
    pub fn is_waiting(self) -> bool {
        use libc::*;
        let waits = [SYS_futex, SYS_poll, SYS_ppoll, SYS_epoll_wait, SYS_epoll_pwait, SYS_pselect6];
        matches!(self, Self::Blocked { call, .. } if waits.contains(&call))
    }

    /// Names what a Python thread is blocked in. A wait gets no name, since it may be for the GIL.
    pub fn operation(self) -> Option<&'static str> {
        use libc::*;
        let Self::Blocked { call, .. } = self else { return None };
        #[expect(non_upper_case_globals, reason = "these are libc's names")]
        Some(match call {
            SYS_read | SYS_pread64 | SYS_readv | SYS_preadv => "read",
            SYS_recvfrom | SYS_recvmsg => "recv",
            SYS_open | SYS_openat | SYS_newfstatat | SYS_statx => "open",
            SYS_write | SYS_pwrite64 | SYS_writev | SYS_fsync | SYS_fdatasync => "write",
            SYS_nanosleep | SYS_clock_nanosleep => "sleep",
            _ => return None,
        })
    }
}

/// The open `syscall` file of each slot's thread.
#[derive(Default)]
pub struct ProcFiles([Option<(u32, File)>; threads::MAX]);

impl ProcFiles {
    /// Gives the calling thread an empty table of descriptors, so that the program can neither see
    /// nor close these files. That needs Linux 5.9.
    pub fn new() -> Option<Self> {
        // SAFETY: with this flag it closes only the calling thread's copies, which nothing uses.
        let result =
            unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        (result == 0).then(Self::default)
    }

    pub fn state(&mut self, thread: Thread) -> Option<State> {
        let (file, mut buffer) = (&mut self.0[thread.slot], [0; 256]);
        if file.as_ref().is_none_or(|file| file.0 != thread.id) {
            let path = format!("/proc/self/task/{}/syscall", thread.id);
            *file = Some((thread.id, File::open(path).ok()?));
        }
        let len = file.as_ref()?.1.read_at(&mut buffer, 0).ok()?;
        let mut words = str::from_utf8(&buffer[..len]).ok()?.split_ascii_whitespace();
        let Ok(call) = words.next()?.parse() else { return Some(State::Running) };
        let mut last = || u64::from_str_radix(words.next_back()?.strip_prefix("0x")?, 16).ok();
        let (instruction, stack_pointer) = (last()?, last()?);
        Some(State::Blocked { call, stack_pointer, instruction })
    }
}
