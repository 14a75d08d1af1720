//! What the test suites share: the choice of driver, the harness, and test data.

mod driver;
pub mod harness;

pub use driver::*;
pub use harness::{needs_gpu, needs_test_driver, needs_tool, skip_unless};

pub const MIB: usize = 1 << 20;

/// Bytes that differ for each seed, and at each offset.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
