//! What kernels load and store, as a table and as charts.

use busway_analysis::report::{Buffers, KernelTraffic, Request, Traffic};
use busway_data::{Bytes, Count};

use crate::{
    document::{Block, Document, Flow, Memory, MemoryChart},
    format::{counted, or_blank, percent, time, truncated},
};

pub const WITHOUT_IDLE_TIME: &str = "Counters stop the GPU after each kernel, so idle time is left out. For the host and for overlap, record without them.";

const MAX_ROWS: usize = 10;
const MAX_CHARTS: usize = 3;
const MAX_NAME_CHARS: usize = 32;

fn flow(bytes: u64, share: Option<f64>) -> Flow {
    let of_bandwidth = or_blank(share.map(|share| format!(" ({})", percent(share))));
    Flow { label: format!("{}{of_bandwidth}", Bytes(bytes)), share }
}

fn flows(traffic: Traffic) -> [Flow; 2] {
    [
        flow(traffic.loaded_bytes, traffic.loaded_share),
        flow(traffic.stored_bytes, traffic.stored_share),
    ]
}

fn shortened(name: &str) -> String {
    // The namespaces and template arguments are the least informative parts of a C++ name.
    let head =
        name.split('<').next().unwrap_or(name).rsplit("::").next().filter(|head| !head.is_empty());
    let name = head.filter(|_| name.chars().count() > MAX_NAME_CHARS).unwrap_or(name);
    truncated(name, MAX_NAME_CHARS)
}

fn sectors(kernel: &KernelTraffic) -> Option<String> {
    kernel.sectors_per_request.map(|sectors| format!("{sectors:.1}"))
}

fn traffic_rows(kernel: &KernelTraffic) -> Vec<Vec<String>> {
    let memories = [
        ("system", Some(kernel.system)),
        ("device", Some(kernel.device)),
        ("device, past L2", kernel.dram),
    ];
    let mut name = Some(shortened(&kernel.name));
    let row = |(memory, traffic): (&str, Option<Traffic>)| {
        let ([loaded, stored], both) = (flows(traffic?), flow(traffic?.bytes, traffic?.share));
        Some(vec![or_blank(name.take()), memory.to_owned(), loaded.label, stored.label, both.label])
    };
    memories.into_iter().filter_map(row).collect()
}

fn chart(buffers: &Buffers, kernel: &KernelTraffic, title: &str) -> Block {
    let unknown = || [(); 2].map(|()| Flow { label: "not counted".to_owned(), share: None });
    let system = Memory {
        name: "System memory",
        note: format!("over PCIe at {}", buffers.bandwidths.system),
        requested: flows(kernel.system),
        served: flows(kernel.system),
    };
    let device = Memory {
        name: "Device memory",
        note: or_blank(buffers.bandwidths.device),
        requested: flows(kernel.device),
        served: kernel.dram.map_or_else(unknown, flows),
    };
    Block::Memories(Box::new(MemoryChart {
        title: format!("{title}, in {}", time(kernel.dur_ns)),
        kernel_note: or_blank(
            sectors(kernel).map(|sectors| format!("{sectors} sectors per request")),
        ),
        cache_note: or_blank(kernel.l2_hit_rate.map(|rate| format!("{} hits", percent(rate)))),
        memories: [system, device],
    }))
}

pub fn add(document: &mut Document, buffers: &Buffers) {
    let device =
        or_blank(buffers.bandwidths.device.map(|rate| format!(" and device memory at {rate}")));
    document.heading(format!(
        "Kernel memory traffic, against PCIe at {}{device}",
        buffers.bandwidths.system
    ));
    let has_several = buffers.kernels.len() > 1;
    let total = Some(&buffers.total).filter(|_| has_several);
    document.0.extend(total.map(|total| chart(buffers, total, "All kernels")));
    let longest = buffers.kernels.iter().take(MAX_CHARTS);
    document.0.extend(longest.map(|kernel| chart(buffers, kernel, &kernel.name)));

    let shown = || total.into_iter().chain(buffers.kernels.iter().take(MAX_ROWS));
    document
        .table(&["kernel", "memory", "loaded", "stored", "both"], shown().flat_map(traffic_rows));
    let sectors_title = match buffers.total.request {
        Request::L2 => "sectors per request (4 is best)",
        Request::Warp => "sectors per request (over 16 is uncoalesced)",
    };
    document.table(
        &["kernel", "launches", "time", "L2 hits", sectors_title],
        shown().map(|kernel| {
            vec![
                shortened(&kernel.name),
                Count(kernel.launches).to_string(),
                time(kernel.dur_ns),
                or_blank(kernel.l2_hit_rate.map(percent)),
                or_blank(sectors(kernel)),
            ]
        }),
    );
    if buffers.kernels.len() > MAX_ROWS {
        document
            .sentence(format!("The JSON has all {}.", counted(buffers.kernels.len(), "kernel")));
    }
    if buffers.uncounted_kernels > 0 {
        document.sentence(format!(
            "Not counted: {}, such as collectives and any that ran beside one.",
            counted(buffers.uncounted_kernels as usize, "kernel")
        ));
    }
}
