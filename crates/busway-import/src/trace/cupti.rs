//! What Nsight Systems, nvprof and our recordings all have from CUPTI and NVTX.

use busway_data::trace::{Copy, Direction, HostMemory};

/// Converts CUPTI's codes for the copy, its source and its destination. Kinds from 11 are Nsight's.
pub fn copy(kind: i64, [from, to]: [i64; 2], bytes: Option<u64>) -> Copy {
    let memory = |kind| match kind {
        1 => HostMemory::Pageable,
        2 => HostMemory::Pinned,
        5 | 7 => HostMemory::Managed,
        _ => HostMemory::Unknown,
    };
    let (direction, host) = match kind {
        1 | 3 => (Direction::HostToDevice, memory(from)),
        2 | 4 => (Direction::DeviceToHost, memory(to)),
        9 => (Direction::OnHost, memory(from)),
        10 => (Direction::Peer, HostMemory::None),
        11 => (Direction::MigrationToDevice, HostMemory::Managed),
        12 => (Direction::MigrationToHost, HostMemory::Managed),
        13 => (Direction::MigrationToPeer, HostMemory::None),
        _ => (Direction::OnDevice, HostMemory::None),
    };
    Copy { direction, host, bytes, hash: None, file: None }
}

/// Converts CUPTI's code for a counter of unified memory's migrations.
pub fn migration(kind: u64, bytes: Option<u64>) -> Copy {
    let copy_kind = match kind {
        1 => 11,
        2 => 12,
        _ => 13,
    };
    copy(copy_kind, [0, 0], bytes)
}

pub fn name_of(copy: Copy) -> String {
    format!("Memcpy {} ({})", copy.direction.id(), copy.host.id())
}

/// PyTorch numbers each operator's range, which would make every one a site of its own.
pub fn range_name(name: &str) -> &str {
    let end = [", seq = ", ", op_id = "].iter().filter_map(|mark| name.find(mark)).min();
    &name[..end.unwrap_or(name.len())]
}
