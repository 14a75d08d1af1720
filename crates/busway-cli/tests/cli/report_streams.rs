//! Predictions for programs that spread their work over several streams.

use serde_json::{Value, json};

use crate::{
    common::{busway_with, json, printed},
    report::trace_file,
};

const H2D: &str = "Memcpy HtoD (Pinned -> Device)";
const D2H: &str = "Memcpy DtoH (Device -> Pinned)";
const BYTES: u64 = 20_000_000;

/// Work that was queued at the very start, in the order of `place`. Times are in microseconds.
fn queued(place: u64, stream: u64, name: &str, start: u64, duration: u64) -> [Value; 2] {
    let (call, category) = match name {
        H2D | D2H => ("cudaMemcpyAsync", "gpu_memcpy"),
        _ => ("cudaLaunchKernel", "kernel"),
    };
    let args = json!({"device": 0, "stream": stream, "correlation": place + 1, "bytes": BYTES});
    [
        json!({"ph": "X", "cat": "cuda_runtime", "name": call, "pid": 9, "tid": 9, "ts": 2 * place, "dur": 1, "args": args}),
        json!({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, "ts": start + 10, "dur": duration, "args": args}),
    ]
}

/// Milliseconds on Gen3 x16, on NVLink-C2C, and with the data resident.
fn predicted(events: impl IntoIterator<Item = Value>) -> [f64; 3] {
    let file = trace_file(events);
    let result = json(busway_with("report").arg(file.path()));
    [&result["hardware"][0], &result["hardware"][4], &result["what_if"]["resident"]]
        .map(|prediction| prediction["span_ns"].as_f64().unwrap() / 1e6)
}

#[test]
fn streams_are_serialised_in_whatever_order_the_gpu_served_them() {
    let events = (0..40).flat_map(|turn| {
        let (issued, start) = (turn / 4 * 4 + [0, 1, 3, 2][turn as usize % 4], turn * 1005);
        let copy = queued(2 * issued, issued % 4, H2D, start, 1000);
        [copy, queued(2 * issued + 1, issued % 4, "k", start + 1003, 30)].concat()
    });
    // The 800 MB take 59.7 ms at 13.4 GB/s and 1.8 ms at 450 GB/s, and the kernels 1.2 ms.
    let [slow, fast, resident] = predicted(events);
    assert!((59.7..61.0).contains(&slow), "{slow}");
    assert!((1.8..2.3).contains(&fast), "{fast}");
    assert!((1.2..1.4).contains(&resident), "{resident}");
}

#[test]
fn copies_that_ran_together_share_the_link() {
    let events = (0..40).flat_map(|turn| queued(turn, turn % 2, H2D, turn / 2 * 2005 + 2, 2000));
    let [slow, ..] = predicted(events);
    assert!((59.7..61.0).contains(&slow), "{slow}");
}

#[test]
fn overlap_is_not_called_worthless_where_h2d_and_d2h_could_overlap() {
    let said = |ways: [&str; 2]| {
        let file = trace_file((0..20).flat_map(|turn| {
            let copy = queued(2 * turn, 0, ways[turn as usize % 2], turn * 1020, 1000);
            [copy, queued(2 * turn + 1, 0, "k", turn * 1020 + 1003, 10)].concat()
        }));
        printed(busway_with("report").arg(file.path()).output().unwrap())
    };
    assert!(said([H2D, H2D]).contains("Overlap would gain almost nothing"));
    assert!(said([H2D, D2H]).contains("only by running H2D and D2H copies at once"));
}

#[test]
fn h2d_copies_that_could_overlap_the_host_are_a_finding() {
    // The host waits for each and then works, so overlap halves the time all the same.
    let file = trace_file((0..20).flat_map(|turn| {
        let [mut call, copy] = queued(turn, 0, H2D, turn * 2000, 1000);
        (call["name"], call["ts"], call["dur"]) =
            (json!("cudaMemcpy"), json!(turn * 2000), json!(1012));
        [call, copy]
    }));
    let said = printed(busway_with("report").arg(file.path()).output().unwrap());
    assert!(said.contains("run in series with the host's own work"), "{said}");
    assert!(!said.contains("almost nothing") && !said.contains("copies at once"), "{said}");
}
