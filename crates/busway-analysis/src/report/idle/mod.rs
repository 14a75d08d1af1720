//! Why the GPU was idle, where no copy was the cause.

mod gaps;
mod host;
mod loader;
mod samples;
mod stacks;
mod tasks;

pub use gaps::{Cause, Gap, IdleTime, churning_calls, explain};
pub use loader::paced_by_loader;
pub use stacks::{IdleFrame, flame_graph, sites};
pub use tasks::{HostTask, Loading, frames_in_model, times_compiling};
