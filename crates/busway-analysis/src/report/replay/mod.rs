//! Simulates a trace with some of its copies changed, keeping its dependencies.
//!
//! Work starts after its call, after the previous work on its stream, and after any work on another
//! stream that it was seen to wait for. A host wait returns once all the work that had ended by
//! then has ended. Work that was serialised on a copy or compute engine stays serialised. Any delay
//! that these rules do not explain is kept, so an unchanged replay is exact.

mod edit;
mod graph;
mod host_clock;
mod simulate;

pub use edit::Edit;
pub use graph::Replay;
