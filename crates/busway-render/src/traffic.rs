//! The lines of `busway watch`. They come one at a time, so their columns have fixed widths.

use busway_data::{Rate, traffic::Traffic};

use crate::format::{counted, or_blank, percent};

fn columns(cells: [&str; 8]) -> String {
    let [time, gpu, up, up_share, down, down_share, busy, link] = cells;
    format!(
        "{time:>8} {gpu:>4} {up:>12} {up_share:>5} {down:>12} {down_share:>5} {busy:>5}  {link}\n"
    )
}

pub fn header() -> String {
    columns(["time", "GPU", "H2D", "PCIe", "D2H", "PCIe", "busy", "state"])
}

pub fn line(traffic: &Traffic) -> String {
    // The link may have dropped to a power-saving state since the sample, so shares are of its
    // best.
    let link = traffic.best_link.or(traffic.link);
    let share = |rate: Option<Rate>| {
        or_blank(link.zip(rate).map(|(link, rate)| percent(link.share_of(rate))))
    };
    let notes = [
        traffic.link.map(|link| link.to_string()),
        traffic
            .best_link
            .filter(|&best| Some(best) != traffic.link)
            .map(|best| format!("of {best}")),
        traffic
            .replays
            .filter(|&count| count > 0)
            .map(|count| format!("({})", counted(count as usize, "replay"))),
        traffic
            .is_sampled
            .then(|| if traffic.up.is_some() { "(sampled)" } else { "(no counters)" }.to_owned()),
    ];
    columns([
        &format!("{:.1} s", traffic.elapsed.0 as f64 / 1e9),
        &traffic.gpu.to_string(),
        &or_blank(traffic.up),
        &share(traffic.up),
        &or_blank(traffic.down),
        &share(traffic.down),
        &or_blank(traffic.busy_percent.map(|busy| format!("{busy}%"))),
        &notes.into_iter().flatten().collect::<Vec<_>>().join(" "),
    ])
}
