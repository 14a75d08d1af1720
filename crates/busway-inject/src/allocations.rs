//! Large pinned allocations that busway makes for `cuMemHostAlloc`.
//!
//! The driver faults in and pins small pages on one thread. busway faults in huge ones on all threads,
//! and registers them. The hooks hide the few ways in which registered memory differs.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::*},
};

use busway::Workers;
use busway_cuda::{
    Context, registration,
    sys::{
        CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
        CU_MEMHOSTREGISTER_PORTABLE, CUdevice_attribute, CUresult,
    },
};
use busway_host::{Mapping, fork};

struct Allocation {
    mapping: Mapping,
    is_portable: bool,
}

/// What the program asked for.
pub struct Description {
    pub start: usize,
    pub is_portable: bool,
}

/// This spares the hooks the lock in a program that has no such allocation.
static HAS_ALLOCATED: AtomicBool = AtomicBool::new(false);

/// Whether the driver has allocated memory that it would not register.
static IS_REFUSED: AtomicBool = AtomicBool::new(false);

/// The lock is never held across a call that can wait for the GPU.
fn allocations() -> Option<MutexGuard<'static, Vec<Allocation>>> {
    static ALLOCATIONS: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());
    let may_have_any = HAS_ALLOCATED.load(Acquire) && !fork::is_child();
    may_have_any.then(|| ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner))
}

pub enum Failure {
    Unsuitable,
    NotRegistered,
}

/// Returns the address of new pinned memory in the current context.
pub fn allocate(len: usize, flags: u32) -> Result<*mut u8, Failure> {
    let device = || Context::current().ok()??.device().ok();
    let same_address =
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    let device = device().filter(|device| {
        flags & !(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP) == 0
            && !IS_REFUSED.load(Relaxed)
            && device.attribute(same_address) == Ok(1)
            && device.shares_host_memory() == Ok(false)
    });
    let mapping = device.and_then(|device| Mapping::shared(len, Workers::near(device)));
    let mapping = mapping.ok_or(Failure::Unsuitable)?;
    let start = mapping.start() as *mut u8;
    // The driver's allocations serve every context, whatever their flags. This call is not made in
    // relaxed capture mode, so that it conflicts with a capture just as the driver's would.
    let every_context = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the mapping is ours, and is dropped only once it is no longer registered.
    unsafe { registration::register(start, len, every_context) }
        .map_err(|_| Failure::NotRegistered)?;
    HAS_ALLOCATED.store(true, Release);
    keep(Allocation { mapping, is_portable: flags & CU_MEMHOSTALLOC_PORTABLE != 0 });
    Ok(start)
}

fn keep(allocation: Allocation) {
    allocations().expect("one has been made").push(allocation);
}

/// Leaves later allocations to the driver.
pub fn stop() {
    IS_REFUSED.store(true, Relaxed);
}

/// Frees the allocation that starts there, if it is one of ours.
pub fn free(start: *mut u8) -> Option<CUresult> {
    let is_it = |allocation: &mut Allocation| allocation.mapping.start() == start as usize;
    let allocation = allocations()?.extract_if(.., is_it).next()?;
    // SAFETY: `allocate` registered it.
    let Err(error) = (unsafe { registration::unregister(start) }) else {
        return Some(CUresult::CUDA_SUCCESS);
    };
    keep(allocation);
    error.code()
}

/// The allocation of ours that holds an address.
pub fn holding(address: usize) -> Option<Description> {
    allocations()?.iter().find_map(|&Allocation { ref mapping, is_portable }| {
        let start = mapping.start();
        (start..start + mapping.size())
            .contains(&address)
            .then_some(Description { start, is_portable })
    })
}

/// Frees those whose context has ended, as the driver does with its own.
pub fn free_ended() {
    let is_alive = |it: &Allocation| registration::may_be_registered(it.mapping.start() as *mut u8);
    allocations().into_iter().for_each(|mut allocations| allocations.retain(is_alive));
}
