//! `busway report`: from traces to a verdict, ranked fixes and what each would gain.

mod before_after;
mod buffers;
mod ceiling;
mod copy_calls;
mod copy_classes;
mod findings;
mod gate;
pub mod history;
mod idle;
mod job;
mod migrations;
mod no_work;
mod overhead;
mod program;
mod redundancy;
mod replay;
mod selection;
mod single;
mod steps;
mod totals;
mod under_run;
mod warm_up;
mod what_if;

pub use before_after::BeforeAfter;
pub use buffers::{Buffers, KernelTraffic, Request, Traffic};
pub use ceiling::{Basis, Ceiling, pinned_rate_of};
pub use copy_classes::CopyClass;
pub use findings::{
    DeviceMemory, Finding, FindingKind, Kernels, MIN_SAVING, Occurrences, Remedy, Rereads, ZeroCopy,
};
pub use gate::GateFailure;
pub use idle::{HostTask, IdleFrame, IdleTime, Loading};
pub use job::of_job;
pub use no_work::NoWork;
pub use program::{Library, Program};
pub use redundancy::Contents;
pub use selection::Selection;
pub use single::{Bound, Report, replayed_span, report};
pub use steps::typical_step;
pub use totals::{Copies, Device, Split};
pub use what_if::{Hardware, Interconnect, Prediction, WhatIf};
