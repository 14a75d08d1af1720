//! Turns CUPTI's buffers of GPU work into records.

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

/// CUPTI keeps a buffer until all the work in it is done, which on a busy GPU is after it has filled.
/// So buffers start small in each period between flushes, and grow as they fill.
const SMALLEST: usize = 4 << 10;
const DOUBLINGS: usize = 6;
const BUFFERS_OF_A_SIZE: usize = 2;

static LENT_THIS_PERIOD: AtomicUsize = AtomicUsize::new(0);

pub fn new_period() {
    LENT_THIS_PERIOD.store(0, Relaxed);
}

pub unsafe extern "C" fn lend(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    let len =
        SMALLEST << (LENT_THIS_PERIOD.fetch_add(1, Relaxed) / BUFFERS_OF_A_SIZE).min(DOUBLINGS);
    // SAFETY: CUPTI passes three places to write. Given null, it drops records and counts them.
    unsafe {
        buffer.write(libc::malloc(len).cast());
        size.write(len);
        most_records.write(0);
    }
}

pub unsafe extern "C" fn receive(_: CUcontext, _: u32, buffer: *mut u8, _: usize, used: usize) {
    hook_guard(|| {
        let next = CUPTI.get()?.cuptiActivityGetNextRecord?;
        let (mut record, mut records) = (ptr::null_mut(), Vec::new());
        // SAFETY: the buffer is one that `lend` made, and each record in it is of its stated kind.
        unsafe {
            while next(buffer, used, &mut record) == CUptiResult::CUPTI_SUCCESS {
                records.push(record);
            }
            log::with_many(records.len(), |log| {
                records.iter().for_each(|&record| add(log, record))
            });
            libc::free(buffer.cast());
        }
        Some(())
    });
}

unsafe fn add(log: &mut Log, activity: *const CUpti_Activity) {
    /// The times and the [`GpuWork`] of a record, whose types share these names.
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
    // SAFETY: only fields that every version's record has are read.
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
                let moved = activity.cast::<CUpti_ActivityUnifiedMemoryCounter3>();
                let (kind, start, end) = ((*moved).counterKind, (*moved).start, (*moved).end);
                let down = CUpti_ActivityUnifiedMemoryCounterKind::CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH;
                let device = if kind == down { (*moved).srcId } else { (*moved).dstId };
                let record = Record::Migration {
                    duration: end.wrapping_sub(start),
                    device,
                    kind: kind.0 as u8,
                    address: (*moved).address,
                    bytes: (*moved).value,
                };
                ([start, end], device, record)
            }
            _ => return,
        }
    };
    // Work that had not finished by the last flush has no times.
    if start == 0 || end < start {
        log.dropped += 1;
    } else if start as i64 >= log.opened_at {
        log.devices.insert(device);
        log.push(start as i64, &record);
    }
}
