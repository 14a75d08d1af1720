//! The threads that have used CUDA most recently, which are the ones to sample.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicUsize, Ordering::Relaxed};

use crate::{python, thread_id};

pub const MAX: usize = 8;

/// Its fields may be read while they change. That costs one sample, since all reads are checked.
struct Slot {
    id: AtomicU32,
    python_state: AtomicUsize,
    last_call: AtomicI64,
}

static SLOTS: [Slot; MAX] = [const {
    Slot { id: AtomicU32::new(0), python_state: AtomicUsize::new(0), last_call: AtomicI64::new(0) }
}; MAX];

#[derive(Clone, Copy)]
pub struct Thread {
    pub slot: usize,
    pub id: u32,
    pub python_state: usize,
}

/// The thread that starts the recording keeps the first slot, since a framework's own threads may
/// make all its calls.
pub fn note_first_thread() {
    SLOTS.iter().for_each(|slot| slot.id.store(0, Relaxed));
    note(|_| Some(&SLOTS[0]), 0);
}

pub fn note_this_thread(time: i64) {
    let choose = |id| {
        let own = SLOTS.iter().find(|slot| slot.id.load(Relaxed) == id);
        own.or_else(|| SLOTS[1..].iter().min_by_key(|slot| slot.last_call.load(Relaxed)))
    };
    note(choose, time);
}

fn note(choose: impl Fn(u32) -> Option<&'static Slot>, time: i64) {
    let (id, state) = (thread_id::current(), python::get().map(|it| it.this_thread_state()));
    if !matches!(state, Some(None | Some(0)))
        && let Some(slot) = choose(id)
    {
        slot.python_state.store(state.flatten().unwrap_or(0), Relaxed);
        slot.last_call.store(time, Relaxed);
        slot.id.store(id, Relaxed);
    }
}

pub fn all() -> impl Iterator<Item = Thread> {
    let thread = |(slot, fields): (usize, &Slot)| Thread {
        slot,
        id: fields.id.load(Relaxed),
        python_state: fields.python_state.load(Relaxed),
    };
    SLOTS.iter().enumerate().map(thread).filter(|thread| thread.id != 0)
}

/// Frees the thread's slot if it has ended, and returns whether it has.
pub fn forget_if_ended(thread: Thread) -> bool {
    // SAFETY: signal zero is never sent.
    let has_ended = unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread.id, 0) } != 0;
    let slot = &SLOTS[thread.slot];
    if has_ended && slot.id.compare_exchange(thread.id, 0, Relaxed, Relaxed).is_ok() {
        slot.last_call.store(0, Relaxed);
    }
    has_ended
}
