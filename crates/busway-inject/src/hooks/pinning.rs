//! Hooks for the program's pinned memory. They make large allocations, and follow all for the `memcpy` hook.

use std::{
    ffi::{c_uint, c_void},
    time::Instant,
};

use busway::{
    Workers,
    in_place::{self, Room, release},
};
use busway_cuda::{
    Context,
    sys::{
        CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTALLOC_WRITECOMBINED, CU_MEMHOSTREGISTER_IOMEMORY,
        CUpointer_attribute, CUresult,
    },
};
use busway_host::{fork, hook_guard, pages::HUGE_PAGE};
use busway_tensors::thresholds::{MIN_MEMCPY_LEN, MIN_PINNED_ALLOCATION};

use super::{device_memory::retry_without_pinned_files, memory};
use crate::{
    allocations::{self, Description, Failure},
    pinned, stats,
};

/// Workers start here because `memcpy` may neither make threads nor call CUDA.
fn track(
    result: CUresult,
    start: impl FnOnce() -> *mut c_void,
    len: usize,
    is_plain_memory: bool,
) -> CUresult {
    if result == CUresult::CUDA_SUCCESS && len > 0 && !fork::is_child() {
        hook_guard(|| {
            stats::attach_once();
            let workers =
                (is_plain_memory && len >= MIN_MEMCPY_LEN).then(workers_for_this_gpu).flatten();
            let start = start() as usize;
            pinned::add(start..start + len, workers);
            if workers.is_some() {
                memory::enable_memcpy_hook();
            }
        });
    }
    result
}

fn workers_for_this_gpu() -> Option<&'static Workers> {
    let device = Context::current().ok()??.device().ok()?;
    (!device.shares_host_memory().ok()?).then(|| Workers::near(device))
}

fn allocate(
    out: *mut *mut c_void,
    len: usize,
    flags: c_uint,
    driver: impl Fn() -> CUresult,
) -> CUresult {
    let is_candidate = len >= MIN_PINNED_ALLOCATION && !out.is_null() && !fork::is_child();
    let ours = is_candidate.then(|| hook_guard(|| allocate_quickly(len, flags))).flatten();
    let result = match ours {
        Some(Ok(start)) => {
            // SAFETY: the program passed a place for the address.
            unsafe { out.write(start.cast()) };
            CUresult::CUDA_SUCCESS
        }
        _ => pin(len, driver),
    };
    if result == CUresult::CUDA_SUCCESS && matches!(ours, Some(Err(Failure::NotRegistered))) {
        allocations::stop();
    }
    // SAFETY: on success an address has just been written there.
    track(result, || unsafe { out.read() }, len, flags & CU_MEMHOSTALLOC_WRITECOMBINED == 0)
}

/// Pinned files count against any cap on pinned memory.
fn pin(len: usize, driver: impl Fn() -> CUresult) -> CUresult {
    retry_without_pinned_files(driver, || in_place::room_for(len) != Room::TooLittle)
}

fn allocate_quickly(len: usize, flags: c_uint) -> Result<*mut u8, Failure> {
    let started = Instant::now();
    stats::attach_once();
    let room = in_place::room_for(len);
    // The driver alone decides what becomes of an allocation that does not fit.
    if !(room == Room::Enough || (room == Room::WithoutPinnedFiles && release::unpin_all())) {
        return Err(Failure::Unsuitable);
    }
    let start = allocations::allocate(len, flags)?;
    stats::current().pinned_allocations.add_timed(len, started.elapsed());
    Ok(start)
}

fn register(
    start: *mut c_void,
    len: usize,
    flags: c_uint,
    driver: impl Fn() -> CUresult,
) -> CUresult {
    match pin(len, driver) {
        // This is the driver's answer for memory that it has allocated itself.
        CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED if ours(start as u64).is_some() => {
            CUresult::CUDA_ERROR_INVALID_VALUE
        }
        result => track(result, || start, len, flags & CU_MEMHOSTREGISTER_IOMEMORY == 0),
    }
}

fn ours(address: u64) -> Option<Description> {
    hook_guard(|| allocations::holding(address as usize))?
}

/// The driver rounds the mapping of an allocation up to 2 MiB, and that of a registration to a page.
///
/// # Safety
/// The driver must just have written the attribute to `out`.
unsafe fn correct(attribute: CUpointer_attribute, out: *mut c_void, address: u64) {
    if attribute == CUpointer_attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE
        && ours(address).is_some()
        // SAFETY: this attribute is a size.
        && let Some(size) = unsafe { out.cast::<usize>().as_mut() }
    {
        *size = size.next_multiple_of(HUGE_PAGE);
    }
}

driver_hooks! {
    fn cuMemHostAlloc(out: *mut *mut c_void, len: usize, flags: c_uint) [driver] {
        allocate(out, len, flags, driver)
    }
    fn cuMemAllocHost_v2(out: *mut *mut c_void, len: usize) [driver] {
        allocate(out, len, 0, driver)
    }
    fn cuMemHostRegister(start: *mut c_void, len: usize, flags: c_uint) [driver] {
        register(start, len, flags, driver)
    }
    fn cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: c_uint) [driver] {
        register(start, len, flags, driver)
    }
    fn cuMemFreeHost(start: *mut c_void) [driver] {
        pinned::remove(start as usize);
        hook_guard(|| allocations::free(start.cast())).flatten().unwrap_or_else(driver)
    }
    fn cuMemHostUnregister(start: *mut c_void) [driver] {
        if ours(start as u64).is_some_and(|allocation| allocation.start == start as usize) {
            return CUresult::CUDA_ERROR_INVALID_VALUE;
        }
        pinned::remove(start as usize);
        driver()
    }
    fn cuMemHostGetFlags(out: *mut c_uint, address: *mut c_void) [driver] {
        let result = driver();
        if result == CUresult::CUDA_SUCCESS && ours(address as u64).is_some_and(|it| !it.is_portable) {
            // SAFETY: the driver has just written there.
            unsafe { *out &= !CU_MEMHOSTALLOC_PORTABLE };
        }
        result
    }
    fn cuPointerGetAttribute(out: *mut c_void, attribute: CUpointer_attribute, address: u64) [driver] {
        let result = driver();
        if result == CUresult::CUDA_SUCCESS {
            // SAFETY: the driver has just written there.
            unsafe { correct(attribute, out, address) };
        }
        result
    }
    fn cuPointerGetAttributes(
        count: c_uint, attributes: *mut CUpointer_attribute, outs: *mut *mut c_void, address: u64,
    ) [driver] {
        let result = driver();
        for index in (0..count as usize).filter(|_| result == CUresult::CUDA_SUCCESS) {
            // SAFETY: the driver has just read both arrays, and written to each output.
            unsafe { correct(*attributes.add(index), *outs.add(index), address) };
        }
        result
    }
}
