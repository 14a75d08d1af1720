//! The functions for allocations and pointer attributes.

use std::{
    ffi::{c_uint, c_void},
    ptr, slice,
    sync::Arc,
};

use busway_cuda::sys::*;

use crate::{
    abi::{CuResult, INVALID_VALUE, write_out},
    allocation::{Allocation, DEVICE_BIT, DEVICE_MEMORY, Kind},
    context_stack, faults,
    pinned_pages::PinnedPages,
    settings::setting,
    state::state,
    streams,
};

const READ_WRITE: u32 = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE.0;

fn map(len: usize, kind: Kind) -> CuResult<u64> {
    let sharing = if kind == Kind::Pinned { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
    let flags = sharing | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping aliases nothing, and the advice only spares the tests page faults.
    let address = unsafe {
        let address =
            libc::mmap(ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        libc::madvise(address, len, libc::MADV_HUGEPAGE);
        address
    };
    if address == libc::MAP_FAILED {
        Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY)
    } else {
        Ok(address as u64)
    }
}

fn add(start: u64, len: usize, kind: Kind) -> CuResult<u64> {
    streams::check_no_global_capture()?;
    let (context, device) = (context_stack::current()?, context_stack::current_device()?);
    let mut state = state();
    if state.allocation_at(start).is_some_and(|other| other.kind == Kind::Pinned) {
        return Err(INVALID_VALUE);
    }
    let last = state.allocations.range(..start + len as u64).next_back();
    if last.is_some_and(|(_, other)| other.end() > start) {
        return Err(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    }
    state
        .allocations
        .insert(start, Allocation { start, len, kind, context, device, flags: 0, pages: None });
    Ok(start)
}

#[unsafe(export_name = "testDriverDeviceBytes")]
pub extern "C" fn device_bytes() -> usize {
    let state = state();
    state
        .allocations
        .values()
        .filter(|found| found.kind == Kind::Device)
        .map(|found| found.len)
        .sum()
}

fn check_pinnable(len: usize) -> CuResult {
    if setting("PIN_LIMIT").is_some_and(|limit| len > limit)
        || setting("PIN_CAP").is_some_and(|cap| faults::testDriverPinnedBytes() + len > cap)
    {
        return Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    }
    Ok(())
}

pub fn allocate(len: usize, kind: Kind) -> CuResult<u64> {
    if kind == Kind::Pinned {
        check_pinnable(len)?;
    }
    if kind == Kind::Device
        && setting("DEVICE_LIMIT").is_some_and(|limit| device_bytes() + len > limit)
    {
        return Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    }
    add(map(len, kind)? | if kind == Kind::Device { DEVICE_BIT } else { 0 }, len, kind)
}

fn with_flags(start: u64, flags: c_uint) -> u64 {
    let mut state = state();
    let pinned = state.allocations.get_mut(&start).unwrap();
    pinned.flags = flags | CU_MEMHOSTALLOC_DEVICEMAP;
    if pinned.kind == Kind::Registered && flags & CU_MEMHOSTREGISTER_READ_ONLY != 0 {
        pinned.pages = PinnedPages::new(start, pinned.len).map(Arc::new);
    }
    start
}

/// Waits for the whole context first, as the real driver does.
fn free(start: u64, kinds: &[Kind]) -> CuResult {
    let is_file = match state().allocations.get(&start) {
        Some(found) if kinds.contains(&found.kind) => found.pages.is_some(),
        _ => return Err(INVALID_VALUE),
    };
    let _submissions = is_file.then(|| streams::SUBMISSIONS.lock());
    context_stack::synchronize(context_stack::current()?);
    state().allocations.remove(&start).map(drop).ok_or(INVALID_VALUE)
}

unsafe fn describe(address: u64, attribute: CUpointer_attribute, out: *mut c_void) -> CuResult {
    use CUpointer_attribute as Attribute;
    let state = state();
    let found = state.allocation_at(address);
    let kind = found.map(|found| found.kind);
    let reservation =
        state.reservations.range(..=address).next_back().map(|(&start, &len)| (start, len));
    let reservation = reservation.filter(|(start, len)| address < start + *len as u64);
    let (start, len) =
        reservation.or(found.map(|found| (found.start, found.len))).unwrap_or_default();
    // SAFETY: the caller passed an output of the attribute's type.
    unsafe {
        match attribute {
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE => write_out(
                out.cast(),
                found.map_or(0u32, |found| if found.is_pinned() { 1 } else { 2 }),
            ),
            Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED => {
                write_out(out.cast(), u32::from(kind == Some(Kind::Managed)))
            }
            Attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => write_out(
                out.cast(),
                kind.map_or(
                    0,
                    |kind| if let Kind::Mapped(access) = kind { access } else { READ_WRITE },
                ),
            ),
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
                write_out(out.cast(), found.map_or(-2, |found| found.device))
            }
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => write_out(out.cast(), start),
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE => write_out(out.cast(), len),
            Attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE => {
                let unit = if kind == Some(Kind::Registered) { 4096 } else { 2 << 20 };
                write_out(out.cast(), len.next_multiple_of(unit))
            }
            _ => Err(CUresult::CUDA_ERROR_NOT_SUPPORTED),
        }
    }
}

exports! {
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { write_out(free, DEVICE_MEMORY).and(write_out(total, DEVICE_MEMORY)) }
    fn cuMemAlloc_v2(out: *mut u64, len: usize) { write_out(out, allocate(len, Kind::Device)?) }
    fn cuMemAllocAsync(out: *mut u64, len: usize, _stream: CUstream) { write_out(out, allocate(len, Kind::Device)?) }
    fn cuMemAllocManaged(out: *mut u64, len: usize, _flags: c_uint) { write_out(out, allocate(len, Kind::Managed)?) }
    fn cuMemHostAlloc(out: *mut u64, len: usize, flags: c_uint) { write_out(out, with_flags(allocate(len, Kind::Pinned)?, flags)) }
    fn cuMemAllocHost_v2(out: *mut u64, len: usize) { write_out(out, with_flags(allocate(len, Kind::Pinned)?, 0)) }
    fn cuMemHostGetFlags(out: *mut c_uint, address: u64) {
        write_out(out, state().allocation_at(address).filter(|found| found.is_pinned()).ok_or(INVALID_VALUE)?.flags)
    }
    fn cuMemHostRegister_v2(start: u64, len: usize, flags: c_uint) {
        check_pinnable(len)?;
        add(start, len, Kind::Registered).map(|start| _ = with_flags(start, flags))
    }
    fn cuMemPrefetchAsync(_start: u64, _len: usize, _to: CUdevice, stream: CUstream) { streams::enqueue(stream, None).map(drop) }
    fn cuMemHostGetDevicePointer_v2(out: *mut u64, start: u64, _flags: c_uint) { write_out(out, start) }
    fn cuMemFree_v2(start: u64) { free(start, &[Kind::Device, Kind::Managed]) }
    fn cuMemFreeHost(start: u64) { free(start, &[Kind::Pinned]) }
    fn cuMemHostUnregister(start: u64) { free(start, &[Kind::Registered]) }

    fn cuMemAddressReserve(out: *mut u64, len: usize, _alignment: usize, _hint: u64, _flags: u64) {
        let start = map(len, Kind::Device)? | DEVICE_BIT;
        state().reservations.insert(start, len);
        write_out(out, start)
    }
    fn cuMemCreate(out: *mut u64, _len: usize, _properties: *const CUmemAllocationProp, _flags: u64) { write_out(out, 1) }
    fn cuMemMap(start: u64, len: usize, _offset: usize, _handle: u64, _flags: u64) { add(start, len, Kind::Mapped(0)).map(drop) }
    fn cuMemSetAccess(start: u64, len: usize, access: *const CUmemAccessDesc, _count: usize) {
        for (_, mapping) in state().allocations.range_mut(start..start + len as u64) {
            mapping.kind = Kind::Mapped((*access).flags.0);
        }
        Ok(())
    }

    fn cuMemGetAddressRange_v2(start: *mut u64, len: *mut usize, address: u64) {
        let state = state();
        let found = state.allocation_at(address).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        write_out(start, found.start).and(write_out(len, found.len))
    }
    fn cuPointerGetAttribute(out: *mut c_void, attribute: CUpointer_attribute, address: u64) { describe(address, attribute, out) }
    fn cuPointerGetAttributes(count: c_uint, attributes: *const CUpointer_attribute, outs: *const *mut c_void, address: u64) {
        let (attributes, outs) = (slice::from_raw_parts(attributes, count as usize), slice::from_raw_parts(outs, count as usize));
        attributes.iter().zip(outs).try_for_each(|(&attribute, &out)| describe(address, attribute, out))
    }
}
