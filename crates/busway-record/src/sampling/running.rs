//! Copies the registers and stack of a native thread that is running.
//!
//! Only a signal handler can see them, as perf events are closed to most users. The signal comes
//! from a timer on the thread's own CPU time. From Linux 5.9 that fires only as the thread returns
//! to user space, so it never interrupts a system call.

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::{LazyLock, Mutex},
};

use super::{
    threads::{self, Thread},
    unwinder::Snapshot,
};
use crate::clock::now;

/// It is ignored by default, and a program that handles it must expect spurious ones.
pub const SIGNAL: c_int = libc::SIGURG;

/// Each slot's latest snapshot, with its thread and time if it has not been taken. The handler only
/// tries the lock, and a thread that holds it has the signal blocked.
static SNAPSHOTS: [Mutex<(Option<(u32, i64)>, Snapshot)>; threads::MAX] =
    [const { Mutex::new((None, Snapshot::EMPTY)) }; threads::MAX];

/// A timer that fires once.
pub struct Timer {
    id: c_int,
    pub thread: u32,
    is_armed: bool,
}

impl Timer {
    pub fn new(thread: Thread) -> Option<Self> {
        static HAS_HANDLER: LazyLock<bool> = LazyLock::new(install_handler);
        HAS_HANDLER.then_some(())?;
        // This is how the kernel numbers the clock of a thread's CPU time.
        let clock = (!thread.id << 3 | 6) as libc::clockid_t;
        let mut id: c_int = 0;
        // SAFETY: the pointers are to locals, and an all-zero event is valid.
        let result = unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            event.sigev_notify_thread_id = thread.id as c_int;
            event.sigev_value.sival_ptr = ptr::without_provenance_mut(thread.slot);
            libc::syscall(libc::SYS_timer_create, clock, &raw const event, &raw mut id)
        };
        (result == 0).then(|| Self { id, thread: thread.id, is_armed: false })
    }

    /// An armed timer fires at the scheduler's next tick that finds the thread running.
    pub fn set_armed(&mut self, is_armed: bool) {
        if !mem::replace(&mut self.is_armed, is_armed) && !is_armed {
            return;
        }
        let time = |tv_nsec| libc::timespec { tv_sec: 0, tv_nsec };
        let setting = libc::itimerspec { it_interval: time(0), it_value: time(is_armed.into()) };
        // SAFETY: the timer is ours, and the pointer is to a local.
        unsafe { libc::syscall(libc::SYS_timer_settime, self.id, 0, &raw const setting, 0usize) };
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.id) };
    }
}

/// Passes on the thread's snapshot and its time, if there is a new one.
pub fn take<T>(thread: Thread, read: impl FnOnce(&Snapshot, i64) -> Option<T>) -> Option<T> {
    let mut slot = SNAPSHOTS[thread.slot].try_lock().ok()?;
    let (_, time) = slot.0.take().filter(|taken| taken.0 == thread.id)?;
    read(&slot.1, time)
}

/// Returns false once the program has taken the signal for itself.
pub fn has_our_handler() -> bool {
    current_handler() == on_signal as *const () as usize
}

fn current_handler() -> libc::sighandler_t {
    // SAFETY: it only reads the action, into a local.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGNAL, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

fn install_handler() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version = Vec::from_iter(release.split('.').map_while(|part| part.parse::<u32>().ok()));
    if version[..] < [5, 9][..] || current_handler() != libc::SIG_DFL {
        return false;
    }
    // SAFETY: the handler is in this library, which is never unloaded.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        libc::sigfillset(&mut action.sa_mask);
        libc::sigaction(SIGNAL, &action, ptr::null_mut()) == 0
    }
}

extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes these two structures. A later handler that calls this one may not.
    let (Some(info), Some(context)) =
        (unsafe { (info.as_ref(), context.cast::<libc::ucontext_t>().as_ref()) })
    else {
        return;
    };
    // SAFETY: a timer's signal has a value.
    let slot =
        (info.si_code == libc::SI_TIMER).then(|| unsafe { info.si_value() }.sival_ptr.addr());
    let Some(Ok(mut slot)) = slot.and_then(|slot| SNAPSHOTS.get(slot)).map(Mutex::try_lock) else {
        return;
    };
    let register = |index: c_int| context.uc_mcontext.gregs[index as usize] as u64;
    // SAFETY: this is the thread's own `errno`.
    let errno = unsafe { libc::__errno_location().read() };
    slot.1.fill(register(libc::REG_RIP), register(libc::REG_RSP), Some(register(libc::REG_RBP)));
    slot.0 = Some((rustix::thread::gettid().as_raw_nonzero().get() as u32, now()));
    // SAFETY: as above.
    unsafe { libc::__errno_location().write(errno) };
}
