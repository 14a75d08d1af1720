//! Finds the Python line that made a call. A thread's own frames cannot change while it is in one.

use std::{
    ops::ControlFlow,
    process,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{
    memory_reader::{Memory, MemoryReader},
    python::{Frame, LineCache, PageCache, Python},
    thread_id,
};

/// The state of the last thread that used CUDA from the user's own code.
static LAST_USER_STATE: AtomicUsize = AtomicUsize::new(0);
static OWN_PAGES: Mutex<Option<PageCache>> = Mutex::new(None);
static WAITING_THREAD_CACHES: Mutex<Option<(PageCache, LineCache)>> = Mutex::new(None);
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
    let is_users = |frame| Some(python.code(frame, direct)?.is_users());
    // While Python finalises, its main thread unmaps the frames of the other threads.
    let own = match state {
        0 => [None; 2],
        _ if thread_id::current() == *PID => innermost(python, state, &direct, is_users),
        _ => with_cache(&OWN_PAGES, |pages| innermost(python, state, pages.refresh(), is_users)),
    };
    if own[0].is_some() {
        LAST_USER_STATE.store(state, Relaxed);
    }
    joined(own, |frame| python.describe(&python.code(frame, direct)?, direct)).or_else(|| {
        with_cache(&WAITING_THREAD_CACHES, |(pages, lines)| of_waiting_thread(python, pages, lines))
    })
}

/// Autograd and XLA work on threads of their own, usually while Python waits for them.
fn of_waiting_thread(
    python: &Python,
    pages: &mut PageCache,
    lines: &mut LineCache,
) -> Option<String> {
    lines.expire();
    let is_users = |frame| Some(lines.read(python, frame)?.is_users);
    let frames = innermost(python, LAST_USER_STATE.load(Relaxed), pages.refresh(), is_users);
    Some(joined(frames, |frame| Some(lines.get(frame)?.text.clone()))? + ", by a helper thread")
}

/// A thread that finds the cache in use works without it.
fn with_cache<C: Default, T>(cache: &Mutex<Option<C>>, work: impl FnOnce(&mut C) -> T) -> T {
    match cache.try_lock() {
        Ok(mut cache) => work(cache.get_or_insert_default()),
        Err(_) => work(&mut C::default()),
    }
}

/// Returns the innermost frame of the user's own code, and the innermost of all if that is another.
fn innermost(
    python: &Python,
    state: usize,
    memory: &impl Memory,
    mut is_users: impl FnMut(Frame) -> Option<bool>,
) -> [Option<Frame>; 2] {
    let [mut users, mut library] = [None; 2];
    python.walk(state, memory, |frame| {
        match is_users(frame) {
            Some(true) => users = Some(frame),
            Some(false) => library = library.or(Some(frame)),
            None => {}
        }
        if users.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    [users, library]
}

fn joined(frames: [Option<Frame>; 2], line: impl Fn(Frame) -> Option<String>) -> Option<String> {
    let lines = frames.into_iter().flatten().filter_map(line);
    lines.reduce(|users, library| format!("{users} > {library}"))
}
