//! Summarises the stats, outside the preloaded library.

use std::{cmp::Reverse, sync::atomic::Ordering::Relaxed};

use busway::Bypass;
use busway_data::{
    Bytes, Count, Nanos,
    run_summary::{Copies, LeftAlone, RunSummary, TakenOver, Verification},
};

use crate::stats::{Counter, RunStats};

impl RunStats {
    pub fn summary(&self) -> RunSummary {
        let copies = |counter: &Counter| Copies {
            count: Count(counter.count.load(Relaxed)),
            bytes: Bytes(counter.bytes.load(Relaxed)),
            time: Nanos(counter.nanoseconds.load(Relaxed)),
        };
        let left_alone = |&reason: &Bypass| {
            let Copies { count, bytes, .. } = copies(self.bypassed(reason));
            (count.0 > 0).then(|| LeftAlone {
                id: reason.id().into(),
                reason: reason.describe().into(),
                count,
                bytes,
            })
        };
        let mut left_alone: Vec<_> = Bypass::ALL.iter().filter_map(left_alone).collect();
        left_alone.sort_by_key(|left| Reverse(left.bytes));
        let init_result = busway_cuda::sys::cudaError_enum(self.init_error.load(Relaxed));
        RunSummary {
            cuda_processes: Count(self.cuda_processes.load(Relaxed)),
            cuda_error: busway_cuda::Error::check("cuInit", init_result)
                .err()
                .map(|error| error.to_string()),
            taken_over: TakenOver {
                uploads: copies(&self.uploads),
                downloads: copies(&self.downloads),
                host_copies: copies(&self.host_copies),
                host_fills: copies(&self.host_fills),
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
