//! `--verify`: compares each copy that we made with what the driver reads.

use std::slice;

use busway::{Transfer, strided::Rows};
use busway_cuda::{RelaxedCapture, call};

use crate::stats;

const WINDOW: usize = 8 << 20;

/// Counts the outcome, and returns false if the copy must be made again.
///
/// # Safety
/// The transfer's ranges must be valid.
pub unsafe fn device_copy(transfer: &Transfer<'_>) -> bool {
    compare(transfer.len, |offset, window| {
        let (device, stream) = (transfer.device + offset as u64, transfer.stream.as_raw());
        // SAFETY: a download to pageable memory is complete on return; the caller guarantees the rest.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(window.as_mut_ptr().cast(), device, window.len(), stream))?;
            Ok(window == slice::from_raw_parts(transfer.host.add(offset), window.len()))
        }
    })
}

/// As [`device_copy`], for a 2D or 3D copy.
///
/// # Safety
/// The rows must be valid on both sides.
pub unsafe fn strided_copy(transfer: &Transfer<'_>, rows: &Rows) -> bool {
    compare(transfer.len, |offset, window| {
        let mut host = vec![0; window.len()];
        // SAFETY: passed on from the caller.
        unsafe {
            rows.read_device(offset, window, transfer.stream)?;
            rows.read_host(offset, &mut host);
        }
        Ok(*window == host)
    })
}

/// `is_equal` gets each window's offset, and a buffer of its length.
fn compare(len: usize, is_equal: impl Fn(usize, &mut [u8]) -> busway_cuda::Result<bool>) -> bool {
    let compare = || -> busway_cuda::Result<bool> {
        let _relaxed = RelaxedCapture::enter()?;
        let mut window = vec![0u8; WINDOW.min(len)];
        for offset in (0..len).step_by(WINDOW) {
            if !is_equal(offset, &mut window[..WINDOW.min(len - offset)])? {
                return Ok(false);
            }
        }
        Ok(true)
    };
    compare().is_ok_and(|is_equal| count(is_equal, len))
}

/// As [`device_copy`], between host ranges.
///
/// # Safety
/// Both ranges must be readable.
pub unsafe fn host_copy(to: *const u8, from: *const u8, len: usize) -> bool {
    // SAFETY: passed on from the caller.
    count(unsafe { slice::from_raw_parts(to, len) == slice::from_raw_parts(from, len) }, len)
}

/// As [`device_copy`], for a fill.
///
/// # Safety
/// The range must be readable.
pub unsafe fn host_fill(to: *const u8, byte: u8, len: usize) -> bool {
    // SAFETY: passed on from the caller.
    let bytes = unsafe { slice::from_raw_parts(to, len) };
    count(bytes.iter().fold(0, |difference, actual| difference | (actual ^ byte)) == 0, len)
}

fn count(is_equal: bool, len: usize) -> bool {
    let stats = stats::current();
    if is_equal { &stats.verified } else { &stats.mismatched }.add(len);
    is_equal
}
