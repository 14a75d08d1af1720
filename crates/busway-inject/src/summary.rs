//! Summarises the stats, outside the preloaded library.

use std::{cmp::Reverse, sync::atomic::Ordering::Relaxed};

use busway::{Bypass, in_place::NotInPlace};
use busway_data::{
    Bytes, Count, Nanos,
    run_summary::{Copies, LeftAlone, MappedFiles, RunSummary, TakenOver, Verification},
};

use crate::stats::{Counter, RunStats};

impl RunStats {
    pub fn summary(&self) -> RunSummary {
        let copies = |counter: &Counter| Copies {
            count: Count(counter.count.load(Relaxed)),
            bytes: Bytes(counter.bytes.load(Relaxed)),
            time: Nanos(counter.nanoseconds.load(Relaxed)),
        };
        let listed = |reasons: &mut dyn Iterator<Item = (&str, &str, &Counter)>| {
            let mut list = Vec::from_iter(reasons.filter_map(|(id, reason, counter)| {
                let Copies { count, bytes, .. } = copies(counter);
                (count.0 > 0).then(|| LeftAlone {
                    id: id.into(),
                    reason: reason.into(),
                    count,
                    bytes,
                })
            }));
            list.sort_by_key(|left| Reverse(left.bytes));
            list
        };
        let left_alone =
            listed(&mut Bypass::ALL.iter().map(|&it| (it.id(), it.describe(), self.bypassed(it))));
        let not_in_place = listed(
            &mut NotInPlace::ALL.iter().map(|&it| (it.id(), it.describe(), self.not_in_place(it))),
        );
        let init_result = busway_cuda::sys::cudaError_enum(self.init_error.load(Relaxed));
        RunSummary {
            cuda_processes: Count(self.cuda_processes.load(Relaxed)),
            cuda_error: busway_cuda::Error::check("cuInit", init_result)
                .err()
                .map(|error| error.to_string()),
            taken_over: TakenOver {
                uploads: copies(&self.uploads),
                downloads: copies(&self.downloads),
                file_uploads: copies(&self.file_uploads),
                copies_in_runs: copies(&self.copies_in_runs),
                strided_copies: copies(&self.strided_copies),
                host_copies: copies(&self.host_copies),
                host_fills: copies(&self.host_fills),
            },
            pinned_allocations: copies(&self.pinned_allocations),
            mapped_files: MappedFiles {
                pinned_bytes: Bytes(self.pinned_file_bytes.load(Relaxed)),
                not_in_place,
            },
            left_alone,
            unknown_entry_points: Count(self.unknown_entry_points.load(Relaxed)),
            verification: self.verifies().then(|| Verification {
                equal: copies(&self.verified).count,
                different: copies(&self.mismatched).count,
            }),
        }
    }
}
