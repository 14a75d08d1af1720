//! Measured throughput, as bars against the theoretical bandwidth.

use busway_analysis::throughput::{Limit, Operation, Throughput};
use busway_data::trace::Direction;

use crate::{document::Bar, format::or_blank};

pub fn name(operation: Operation) -> String {
    let (memory, direction) = match operation {
        Operation::DeviceRead => return "device memory, read".to_owned(),
        Operation::HostCopy => return "host memory, copy".to_owned(),
        Operation::Pinned(direction) => ("pinned", direction),
        Operation::Pageable(direction) => ("pageable", direction),
        Operation::Staged(direction) => ("pageable under busway run", direction),
    };
    format!("{memory}, {}", if direction == Direction::HostToDevice { "H2D" } else { "D2H" })
}

pub fn formula(limit: Limit) -> String {
    match limit {
        Limit::DeviceMemory(bus) => bus.formula(),
        Limit::Pcie(link) => link.formula(),
    }
}

/// Of consecutive bars with one limit, only the first shows its formula.
pub fn bars(throughputs: &[Throughput]) -> Vec<Bar> {
    let mut previous = None;
    let bar = |row: &Throughput| {
        let is_new = std::mem::replace(&mut previous, row.limit) != row.limit;
        Bar {
            label: name(row.operation),
            value: row.measured,
            limit: row.limit.map(Limit::rate),
            note: or_blank(
                row.limit.filter(|_| is_new).map(|limit| format!("= {}", formula(limit))),
            ),
        }
    };
    throughputs.iter().map(bar).collect()
}
