//! Page migrations of managed (unified) memory.

use busway_data::{
    Intervals,
    trace::{Activity, Direction},
};

/// A prefetch moves whole blocks of this size, and a fault moves less.
const PREFETCH_BLOCK: u64 = 2 << 20;
/// Serving a fault takes up to this long, most of it before any byte moves.
const MAX_FAULT_LATENCY: i64 = 1_000_000;

pub fn is_migration(activity: &Activity) -> bool {
    let directions = [Direction::MigrationToDevice, Direction::MigrationToHost];
    activity.copy().is_some_and(|copy| directions.contains(&copy.direction))
}

pub fn is_fault(activity: &Activity) -> bool {
    is_migration(activity) && activity.copy().is_some_and(|copy| copy.bytes < Some(PREFETCH_BLOCK))
}

/// The time of these migrations, with the gaps between faults that follow closely.
pub fn time_of<'a>(migrations: impl Iterator<Item = &'a Activity>) -> Intervals {
    let with_gap = |last_end: &mut Option<i64>, piece: &Activity| {
        let previous = last_end.replace(piece.end);
        let served_from =
            previous.filter(|end| is_fault(piece) && piece.start - end <= MAX_FAULT_LATENCY);
        Some([served_from.unwrap_or(piece.start).min(piece.start), piece.end])
    };
    migrations.scan(None, with_gap).collect()
}
