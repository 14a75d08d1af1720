//! The graph captures that are under way. The check for an idle GPU would invalidate them.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use busway_cuda::{Context, StreamRef};
use busway_host::fork;

use super::release;

/// A stream's handle, and its context's id. A capture ends with its context, whose id is not used again.
type Capture = (usize, u64);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static CAN_BE_UNSEEN: AtomicBool = AtomicBool::new(false);

fn captures() -> Option<MutexGuard<'static, Vec<Capture>>> {
    static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
    // The program's children cannot capture, and may have inherited the lock.
    let may_have_any = HAS_BEGUN.load(SeqCst) && !fork::is_child();
    may_have_any.then(|| CAPTURES.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Call it before a capture can begin.
pub fn begin(stream: StreamRef<'_>) {
    fork::watch();
    HAS_BEGUN.store(true, SeqCst);
    let _postponed = release::postpone();
    if let Some(context) = stream.context().ok().flatten().and_then(|context| context.id().ok()) {
        captures().into_iter().for_each(|mut all| all.push((stream.as_raw() as usize, context)));
    }
}

/// Call it once a capture has ended or has failed to begin, and when a stream is destroyed.
pub fn end(stream: StreamRef<'_>) {
    // The default streams have one handle in every context.
    let context = || Context::current().ok()??.id().ok();
    let is_default = [StreamRef::LEGACY, StreamRef::PER_THREAD].contains(&stream);
    let context = is_default.then(context).flatten();
    let is_it =
        |it: &Capture| it.0 == stream.as_raw() as usize && context.is_none_or(|id| id == it.1);
    if let Some(mut all) = captures()
        && let Some(index) = all.iter().rposition(is_it)
    {
        all.swap_remove(index);
    }
}

/// For a driver that can begin captures through a function that has no hook.
pub fn note_unseen() {
    CAN_BE_UNSEEN.store(true, SeqCst);
}

pub(super) fn may_be_under_way(context: Context) -> bool {
    let is_in = |id| captures().is_some_and(|all| all.iter().any(|capture| capture.1 == id));
    CAN_BE_UNSEEN.load(SeqCst) || context.id().map_or(true, is_in)
}
