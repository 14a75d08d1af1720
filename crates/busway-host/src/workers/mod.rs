//! The thread pool that copies, packs and hashes host memory. Its threads never call CUDA.

mod backoff;
mod bulk;
mod job_queue;
mod pool;
mod queue;
mod standby;
mod sync;
mod task;
mod threads;

pub use backoff::Backoff;
pub use bulk::ParallelFor;
pub use job_queue::JobQueue;
pub use pool::Workers;
pub use task::{Job, Task};
pub use threads::spawn_with_signals_blocked;
