//! What passes between the Python module and the preloaded library.
//!
//! The two libraries are compiled apart, and may be of different releases. So only C types pass
//! between them, no panic does, and a change to these types needs a new [`SYMBOL`].

use std::ffi::{CStr, c_void};

use busway_cuda::{DevicePtr, sys::CUstream};
use busway_host::stores::Stores;

/// The name under which the preloaded library exports its [`Interface`].
pub const SYMBOL: &CStr = c"busway_engine_v1";

/// Both `stage` functions use the current context, and give false to have the driver make the copy.
#[repr(C)]
pub struct Interface {
    pub stage: unsafe extern "C" fn(&RawCopy) -> bool,
    pub stage_batch: unsafe extern "C" fn(&RawBatch) -> bool,
    /// Takes a GPU's ordinal, and gives its pool or null.
    pub pool: extern "C" fn(usize) -> *const c_void,
    /// Takes a pool, and gives false if an iteration panicked.
    pub for_each: unsafe extern "C" fn(*const c_void, &RawLoop) -> bool,
}

#[repr(C)]
pub struct RawCopy {
    pub(super) is_upload: bool,
    pub(super) host: *mut u8,
    pub(super) device: DevicePtr,
    pub(super) len: usize,
    pub(super) stream: CUstream,
}

/// A batch of the module's, with its methods. Each gives false if it failed or panicked.
#[repr(C)]
pub struct RawBatch {
    pub(super) is_upload: bool,
    pub(super) len: usize,
    pub(super) stream: CUstream,
    pub(super) batch: *const c_void,
    /// The last argument is an index in [`STORES`].
    pub(super) run: unsafe extern "C" fn(*const c_void, usize, *mut u8, usize, usize) -> bool,
    pub(super) enqueue: unsafe extern "C" fn(*const c_void, usize, *mut u8, usize) -> bool,
}

#[repr(C)]
pub struct RawLoop {
    pub(super) count: usize,
    pub(super) body: *const c_void,
    pub(super) run: unsafe extern "C" fn(*const c_void, usize) -> bool,
}

// SAFETY: `batch` points to a `Job`, which is `Sync`.
unsafe impl Sync for RawBatch {}
// SAFETY: `body` points to a closure that is `Sync`.
unsafe impl Sync for RawLoop {}

pub const STORES: [Stores; 3] = [Stores::Cached, Stores::Shared, Stores::Streaming];
