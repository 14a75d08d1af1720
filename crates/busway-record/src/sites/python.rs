//! Finds the Python line that made a call. A thread's own frames cannot change while it is in one.

use std::{
    ops::ControlFlow,
    process,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{
    memory_reader::MemoryReader,
    python::{Code, Python},
    thread_id,
};

/// The state of the last thread that used CUDA from the user's own code.
static LAST_USER_STATE: AtomicUsize = AtomicUsize::new(0);
static PID: LazyLock<u32> = LazyLock::new(process::id);

/// Until another thread uses CUDA from the user's code, helper threads work for this one.
pub fn note_first_thread(python: &Python) {
    LAST_USER_STATE.store(python.this_thread_state().unwrap_or(0), Relaxed);
}

/// Returns the innermost line of the user's own code, then that of a library which it has called.
pub fn current(python: &Python) -> Option<String> {
    let state = python.this_thread_state()?;
    // SAFETY: this thread's frames keep their code objects alive, along with their names and tables.
    let direct = unsafe { MemoryReader::direct() };
    // While Python finalises, its main thread unmaps the frames of the other threads.
    let frames = if thread_id::current() == *PID { direct } else { MemoryReader::CHECKED };
    let own = innermost(python, state, frames, direct);
    if own[0].is_some() {
        LAST_USER_STATE.store(state, Relaxed);
    }
    describe(python, own, direct).or_else(|| {
        // Autograd and XLA work on threads of their own, usually while Python waits for them.
        let (state, checked) = (LAST_USER_STATE.load(Relaxed), MemoryReader::CHECKED);
        let waiting = describe(python, innermost(python, state, checked, checked), checked)?;
        Some(format!("{waiting}, by a helper thread"))
    })
}

/// Returns the innermost frame of the user's own code, and the innermost of all if that is another.
fn innermost(
    python: &Python,
    state: usize,
    frames: MemoryReader,
    objects: MemoryReader,
) -> [Option<Code>; 2] {
    let [mut users, mut library] = [None, None];
    python.walk(state, &frames, |frame| {
        match python.code(frame, objects) {
            Some(code) if code.is_users() => users = Some(code),
            code => library = library.take().or(code),
        }
        if users.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    [users, library]
}

fn describe(python: &Python, frames: [Option<Code>; 2], reader: MemoryReader) -> Option<String> {
    let lines = frames.iter().flatten().filter_map(|code| python.describe(code, reader));
    lines.reduce(|users, library| format!("{users} > {library}"))
}
