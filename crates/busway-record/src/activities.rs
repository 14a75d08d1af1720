//! Converts CUPTI's activity buffers (kernels, copies, memsets and migrations) into records.

use std::{
    ffi::CStr,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use busway_cuda::cupti::{CUpti_ActivityKind as Kind, *};
use busway_data::recording::{GpuWork, Record};
use busway_host::hook_guard;

use crate::{
    find_cupti::CUPTI,
    log::{self, Log},
};

/// CUPTI keeps a buffer until all the work in it has finished, which on a busy GPU is only after
/// the buffer is full. So buffers start small after each flush, and grow as they fill.
const MIN_BUFFER_SIZE: usize = 4 << 10;
const MAX_DOUBLINGS: usize = 6;
const BUFFERS_PER_SIZE: usize = 2;

static BUFFERS_SINCE_FLUSH: AtomicUsize = AtomicUsize::new(0);

pub fn reset_buffer_size() {
    BUFFERS_SINCE_FLUSH.store(0, Relaxed);
}

pub unsafe extern "C" fn buffer_requested(
    buffer: *mut *mut u8,
    size: *mut usize,
    max_records: *mut usize,
) {
    let len = MIN_BUFFER_SIZE
        << (BUFFERS_SINCE_FLUSH.fetch_add(1, Relaxed) / BUFFERS_PER_SIZE).min(MAX_DOUBLINGS);
    // SAFETY: CUPTI passes three valid output pointers. If `malloc` fails, CUPTI drops the records
    // and counts them.
    unsafe {
        buffer.write(libc::malloc(len).cast());
        size.write(len);
        max_records.write(0);
    }
}

pub unsafe extern "C" fn buffer_completed(
    _: CUcontext,
    _: u32,
    buffer: *mut u8,
    _: usize,
    used: usize,
) {
    hook_guard(|| {
        let next = CUPTI.get()?.cuptiActivityGetNextRecord?;
        let (mut record, mut records) = (ptr::null_mut(), Vec::new());
        // SAFETY: `buffer_requested` allocated the buffer, and each record in it is of its stated
        // kind.
        unsafe {
            while next(buffer, used, &mut record) == CUptiResult::CUPTI_SUCCESS {
                records.push(record);
            }
            log::with_many(records.len(), |log| {
                records.iter().for_each(|&record| record_activity(log, record))
            });
            libc::free(buffer.cast());
        }
        Some(())
    });
}

unsafe fn record_activity(log: &mut Log, activity: *const CUpti_Activity) {
    /// Reads the start, the end and the [`GpuWork`] of an activity. Every activity type has these
    /// field names.
    macro_rules! work {
        ($record:ident) => {
            (
                [(*$record).start, (*$record).end],
                GpuWork {
                    duration: (*$record).end.wrapping_sub((*$record).start),
                    device: (*$record).deviceId,
                    stream: (*$record).streamId,
                    correlation: (*$record).correlationId,
                },
            )
        };
    }
    macro_rules! copy {
        ($type:ty) => {{
            let copy = activity.cast::<$type>();
            let (times, work) = work!(copy);
            let (kind, from, to) = ((*copy).copyKind, (*copy).srcKind, (*copy).dstKind);
            (times, work.device, Record::Copy { work, kind, from, to, bytes: (*copy).bytes })
        }};
    }
    // SAFETY: only the leading fields are read, which every CUPTI version's record has.
    let ([start, end], device, record) = unsafe {
        match (*activity).kind {
            Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL => {
                let kernel = activity.cast::<CUpti_ActivityKernel10>();
                let ((times, work), name) = (work!(kernel), (*kernel).name);
                let name = if name.is_null() { c"kernel" } else { CStr::from_ptr(name) };
                (times, work.device, Record::Kernel { work, name: log.name(name.to_bytes()) })
            }
            Kind::CUPTI_ACTIVITY_KIND_MEMCPY => copy!(CUpti_ActivityMemcpy6),
            Kind::CUPTI_ACTIVITY_KIND_MEMCPY2 => copy!(CUpti_ActivityMemcpyPtoP4),
            Kind::CUPTI_ACTIVITY_KIND_MEMSET => {
                let memset = activity.cast::<CUpti_ActivityMemset4>();
                let (times, work) = work!(memset);
                (times, work.device, Record::Memset { work })
            }
            Kind::CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER => {
                let migration = activity.cast::<CUpti_ActivityUnifiedMemoryCounter3>();
                let (kind, start, end) =
                    ((*migration).counterKind, (*migration).start, (*migration).end);
                let device_to_host = CUpti_ActivityUnifiedMemoryCounterKind::CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH;
                let device =
                    if kind == device_to_host { (*migration).srcId } else { (*migration).dstId };
                let record = Record::Migration {
                    duration: end.wrapping_sub(start),
                    device,
                    kind: kind.0 as u8,
                    address: (*migration).address,
                    bytes: (*migration).value,
                };
                ([start, end], device, record)
            }
            _ => return,
        }
    };
    // Work that had not finished by the final flush has no timestamps.
    if start == 0 || end < start {
        log.dropped += 1;
    } else if start as i64 >= log.opened_at {
        log.devices.insert(device);
        log.push(start as i64, &record);
    }
}
