//! Notes which uploads come from a mapped file, since `busway run` would pin one that they repeat.

use std::sync::Mutex;

use busway_cuda::copies::{CopyCall, CopyKind, LinearCopy};
use busway_data::{recording::Record, run_cost::MIN_SHORT_COPY_LEN};
use busway_host::{
    Area,
    mapped_file::{self, Lookup, Lookups, contains},
};

use crate::driver_call::DriverCall;

/// Past this many mappings, the oldest is forgotten.
const MAX_AREAS: usize = 256;

/// The record for a call that has returned, if it was such an upload.
pub fn of(call: &DriverCall<'_>) -> Option<Record> {
    /// Each mapping, and whether its file could be pinned.
    static KNOWN: Mutex<(Lookups, Vec<(Area, bool)>)> = Mutex::new((Lookups::new(), Vec::new()));
    // SAFETY: CUPTI passes the function's parameters.
    let CopyCall::Linear(LinearCopy { from, len, kind, .. }) =
        (unsafe { CopyCall::decode(call.function, call.data.functionParams) })?
    else {
        return None;
    };
    let range = from as usize..(from as usize).checked_add(len)?;
    if len < MIN_SHORT_COPY_LEN
        || kind == CopyKind::DeviceToHost
        || !mapped_file::may_be_in_file(range.start)
    {
        return None;
    }
    let (lookups, areas) = &mut *KNOWN.try_lock().ok()?;
    match lookups.look_at(&range) {
        Lookup::Skipped => {}
        found => {
            let known = areas.extract_if(.., |known| known.0.range.contains(&range.start)).last();
            let Lookup::File { area, .. } = found else { return None };
            let known = known.filter(|known| known.0 == area);
            let qualifies = known.map_or_else(|| mapped_file::qualifies(&area), |known| known.1);
            areas.truncate(MAX_AREAS - 1);
            areas.insert(0, (area, qualifies));
        }
    }
    let file = areas
        .iter()
        .find(|(area, qualifies)| *qualifies && contains(&area.range, &range))?
        .0
        .file?;
    let (correlation, offset) =
        (call.data.correlationId, range.start.wrapping_sub(file.base) as u64);
    let [major, minor] = file.device.map(u64::from);
    Some(Record::FileSource {
        correlation,
        file: file.inode ^ (major << 52) ^ (minor << 40),
        offset,
    })
}
