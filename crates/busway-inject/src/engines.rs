//! An engine for each of the program's contexts.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use busway::Engine;
use busway_cuda::{Context, Result};
use busway_host::fork;

type Engines = Vec<(u64, Arc<Engine>)>;

/// The lock is never held across a call that can wait for the GPU.
fn engines() -> MutexGuard<'static, Engines> {
    static ENGINES: Mutex<Engines> = Mutex::new(Vec::new());
    fork::watch();
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn for_context(context: Context) -> Result<Arc<Engine>> {
    let id = context.id()?;
    let find =
        |engines: &Engines| engines.iter().find(|entry| entry.0 == id).map(|entry| entry.1.clone());
    if let Some(engine) = find(&engines()) {
        return Ok(engine);
    }
    // SAFETY: a hook uses the engine only for a copy in this context, which the program keeps alive.
    // Retaining it would keep a primary context that the program has released.
    let engine = Arc::new(unsafe { Engine::borrowing(context) }?);
    let mut engines = engines();
    Ok(find(&engines).unwrap_or_else(|| {
        engines.push((id, engine.clone()));
        engine
    }))
}

/// Frees the rings of contexts that have ended. A live context's are never freed: unpinning waits
/// for the GPU, and has deadlocked NCCL.
pub fn drop_ended() {
    // Only this lock's holder can add a user, so an engine with none cannot start to pin.
    engines().retain(|(_, engine)| Arc::strong_count(engine) > 1 || engine.holds_pinned_memory());
}
