//! How a job changed from one recorded window to the next.

use busway_data::history::{FindingSummary, WindowSummary};

use super::{findings::Finding, single::Report};

/// A recording keeps this many windows' summaries.
pub const MAX_WINDOWS: usize = 200;
const MAX_FINDINGS: usize = 3;
const MAX_SITE_CHARACTERS: usize = 300;

pub fn summary(report: &Report, start_ns: i64, duration_ns: i64) -> WindowSummary {
    let finding = |finding: &Finding| FindingSummary {
        id: finding.id().to_owned(),
        saving_ns: finding.saving_ns,
        site: finding
            .occurrences
            .sites
            .first()
            .map(|site| site.0.chars().take(MAX_SITE_CHARACTERS).collect()),
    };
    // A GPU may idle at a window's start unseen, but the first and last windows may be cut short.
    let rates = report.devices.iter().map(|device| {
        let span = if report.is_whole_window { duration_ns } else { device.span_ns };
        device.kernel_count as f64 * 1e9 / span.max(1) as f64
    });
    WindowSummary {
        start_ns,
        verdict: report.verdict.id().to_owned(),
        compute_ns: report.split.compute_ns,
        transfer_ns: report.split.transfer_ns,
        communication_ns: report.split.communication_ns,
        host_ns: report.split.host_ns,
        kernels_per_s: rates.fold(0.0, |sum, rate| sum + rate),
        findings: report.findings.iter().take(MAX_FINDINGS).map(finding).collect(),
    }
}

/// Keeps the first window, the last, the last with work, and those that differ most from the one
/// before, so that every change shows when it began.
pub fn thinned(windows: &[WindowSummary], count: usize) -> Vec<WindowSummary> {
    let mut kept = Vec::<&WindowSummary>::new();
    let saved = windows.iter().rfind(|window| window.has_work());
    for window in windows {
        kept.push(window);
        if kept.len() > count.max(3) {
            let change = |index: &usize| difference(kept[index - 1], kept[*index]);
            let least = (1..kept.len() - 1)
                .filter(|&index| Some(kept[index]) != saved)
                .min_by(|a, b| change(a).total_cmp(&change(b)));
            kept.remove(least.unwrap_or(1));
        }
    }
    kept.into_iter().cloned().collect()
}

fn difference(earlier: &WindowSummary, later: &WindowSummary) -> f64 {
    let shares = earlier.shares().into_iter().zip(later.shares()).map(|(a, b)| (a - b).abs());
    let rates = [earlier.kernels_per_s, later.kernels_per_s];
    shares.sum::<f64>() + (rates[0] - rates[1]).abs() / rates[0].max(rates[1]).max(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_both_ends_and_the_start_of_each_change() {
        let window = |start_ns: i64| {
            let host_ns = if (400..450).contains(&start_ns) { 900 } else { 100 + start_ns % 7 };
            WindowSummary { start_ns, compute_ns: 1000 - host_ns, host_ns, ..Default::default() }
        };
        let kept = thinned(&Vec::from_iter((0..1000).map(window)), 4);
        assert_eq!(Vec::from_iter(kept.iter().map(|window| window.start_ns)), [0, 400, 450, 999]);

        let idle = |start_ns| WindowSummary { start_ns, ..Default::default() };
        let kept = thinned(&Vec::from_iter((0..9).map(window).chain((9..20).map(idle))), 4);
        assert_eq!(Vec::from_iter(kept.iter().map(|window| window.start_ns)), [0, 8, 9, 19]);
    }
}
