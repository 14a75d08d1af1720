//! One report for a job with several ranks.

use super::{single::Report, totals::Device};

/// Merges the ranks of one job, and gives the straggler's index. The other ranks wait for it inside
/// their collectives, so it is the one that spends the longest outside them.
pub fn of_job(mut ranks: Vec<Report>) -> Option<(Report, usize)> {
    let own_time = |rank: &Report| rank.split.span() - rank.split.communication_ns;
    let straggler = (0..ranks.len()).rev().max_by_key(|&index| own_time(&ranks[index]))?;
    let mut devices = Vec::new();
    for (index, rank) in ranks.iter().enumerate() {
        let numbered = |device: &Device| Device {
            rank: device.rank.or((ranks.len() > 1).then_some(index as u32)),
            ..device.clone()
        };
        devices.extend(rank.devices.iter().map(numbered));
    }
    devices.sort_by_key(|device| (device.rank, device.id));
    let (files, warnings) =
        (ranks.len(), ranks.iter().flat_map(|rank| rank.warnings.clone()).collect());
    let incomplete_files = ranks.iter().flat_map(|rank| rank.incomplete_files.clone()).collect();
    Some((
        Report { devices, files, warnings, incomplete_files, ..ranks.swap_remove(straggler) },
        straggler,
    ))
}
