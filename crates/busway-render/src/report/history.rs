//! How a job changed over the windows of `busway record --every`.

use busway_analysis::report::history::thinned;
use busway_data::{Count, history::WindowSummary};

use crate::{
    document::{Document, Shares},
    format::{or_blank, percent, truncated},
};

const MAX_TEXT_ROWS: usize = 12;
const MAX_SITE_CHARACTERS: usize = 100;

/// The time since the command's start, as hours, minutes and seconds.
fn start(window: &WindowSummary) -> String {
    let tenths = window.start_ns.max(0) / 100_000_000;
    let (seconds, fraction) = (tenths / 10, (tenths % 10 > 0).then(|| format!(".{}", tenths % 10)));
    format!("{}:{:02}:{:02}{}", seconds / 3600, seconds / 60 % 60, seconds % 60, or_blank(fraction))
}

fn first_finding(window: &WindowSummary) -> Option<String> {
    let finding = window.findings.first()?;
    let site = finding.site.as_ref().map(|site| truncated(site, MAX_SITE_CHARACTERS));
    Some(finding.id.clone() + &or_blank(site.map(|site| format!(" at {site}"))))
}

/// The line that `busway record` prints as each window ends.
pub fn window_line(window: &WindowSummary) -> String {
    let compute = window.has_work().then(|| format!(", compute {}", percent(window.shares()[0])));
    let finding = first_finding(window).map(|finding| format!(", {finding}"));
    format!("at {}: {}{}{}", start(window), window.verdict, or_blank(compute), or_blank(finding))
}

pub fn add(document: &mut Document, windows: &[WindowSummary], is_page: bool) {
    let busy = || windows.iter().filter(|window| window.has_work());
    let compute = |window: &WindowSummary| window.shares()[0];
    let lowest = busy().min_by(|a, b| compute(a).total_cmp(&compute(b)));
    let (Some(first), Some(last), Some(lowest), 2..) =
        (busy().next(), busy().next_back(), lowest, windows.len())
    else {
        return;
    };
    document.heading("How it changed");
    document.sentence(format!(
        "Compute went from {} at {} to {} at {}, and was lowest at {}, with {}. The rest of this report is about the window at {3}.",
        percent(compute(first)),
        start(first),
        percent(compute(last)),
        start(last),
        start(lowest),
        percent(compute(lowest)),
    ));
    let row = |window: &WindowSummary| {
        let mut row = vec![start(window), window.verdict.clone()];
        if window.has_work() {
            row.extend(window.shares().map(percent));
            row.push(Count(window.kernels_per_s as u64).to_string());
            row.extend(first_finding(window));
        }
        row
    };
    let shown = thinned(windows, if is_page { windows.len() } else { MAX_TEXT_ROWS });
    let header = [&["at", "verdict"][..], &Shares::PARTS, &["kernels/s", "first finding"]];
    document.table(&header.concat(), shown.iter().map(row));
    if shown.len() < windows.len() {
        document.sentence(
            "Windows that are like the one before are left out. The page and the JSON have more.",
        );
    }
}
