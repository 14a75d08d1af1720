//! Reads where a thread is blocked from `/proc`, which does not disturb it.

use std::{fs::File, os::unix::fs::FileExt};

use super::threads::{self, Thread};

/// The place of the mask of blocked signals among the fields after a thread's name in `stat`.
const SIGNAL_MASK_FIELD: usize = 29;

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
    /// Names what a thread is blocked in. A wait for a lock gets no name, since it may be the GIL.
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

/// The open `syscall` and `stat` files of each slot's thread.
#[derive(Default)]
pub struct ProcFiles([Option<(u32, [File; 2])>; threads::MAX]);

impl ProcFiles {
    /// Gives the calling thread an empty table of descriptors, so that the program can neither see
    /// nor close these files. That needs Linux 5.9.
    pub fn new() -> Option<Self> {
        // SAFETY: with this flag it closes only the calling thread's copies, which nothing uses.
        let result =
            unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        (result == 0).then(Self::default)
    }

    fn read<'b>(&mut self, thread: Thread, file: usize, buffer: &'b mut [u8]) -> Option<&'b str> {
        let files = &mut self.0[thread.slot];
        if files.as_ref().is_none_or(|files| files.0 != thread.id) {
            let open = |name| File::open(format!("/proc/self/task/{}/{name}", thread.id)).ok();
            *files = Some((thread.id, [open("syscall")?, open("stat")?]));
        }
        let len = files.as_ref()?.1[file].read_at(buffer, 0).ok()?;
        // A thread's name can be any bytes.
        let after_name = buffer[..len].rsplit(|&byte| byte == b')').next()?;
        str::from_utf8(after_name).ok()
    }

    pub fn state(&mut self, thread: Thread) -> Option<State> {
        let mut buffer = [0; 256];
        let mut words = self.read(thread, 0, &mut buffer)?.split_ascii_whitespace();
        let Ok(call) = words.next()?.parse() else { return Some(State::Running) };
        let mut last = || u64::from_str_radix(words.next_back()?.strip_prefix("0x")?, 16).ok();
        let (instruction, stack_pointer) = (last()?, last()?);
        Some(State::Blocked { call, stack_pointer, instruction })
    }

    pub fn accepts_signal(&mut self, thread: Thread, signal: i32) -> bool {
        let mut buffer = [0; 1024];
        let fields = self.read(thread, 1, &mut buffer).unwrap_or_default();
        let mask = fields.split_ascii_whitespace().nth(SIGNAL_MASK_FIELD);
        mask.and_then(|mask| mask.parse::<u64>().ok())
            .is_some_and(|mask| mask >> (signal - 1) & 1 == 0)
    }
}
