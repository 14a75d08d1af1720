//! Damaged and made-up traces, through the reader, the analysis and the renderers.

use busway_analysis::report::{replayed_span, report};
use busway_data::{
    counters::{Allocated, Counter::*},
    history::WindowSummary,
    recording::{Call, Chunk, Counted, GpuWork, Hashed, Location, RangeKey, Record, header},
};
use busway_import::trace::{Error, MAX_DEPTH, MAX_VALUE, read_stream};
use busway_render::{
    report::{Timeline, document, to_perfetto},
    to_html,
};
use fastrand::Rng;
use serde_json::{Value, json};

fn read_one(bytes: &[u8]) -> Result<busway_data::trace::Trace, Error> {
    read_stream(bytes).map(|mut traces| traces.remove(0))
}

const KINDS: [(&str, &str, &str); 5] = [
    ("cudaLaunchKernel", "kernel", "a \"quoted\" ]} name \\"),
    ("cudaLaunchKernel", "kernel", "ncclKernel"),
    ("cudaMemcpyAsync", "gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"),
    ("cudaMemcpyAsync", "gpu_memcpy", "Memcpy HtoD (Pinned -> Device)"),
    ("cudaMemcpy", "gpu_memcpy", "Memcpy DtoH (Device -> Pageable)"),
];

const FRAMES: [(&str, &str); 4] = [
    ("python_function", "a.py(1): f"),
    ("python_function", "torch/serialization.py(1): save"),
    ("cpu_op", "aten::add"),
    ("user_annotation", "forward"),
];

/// Calls and their work, on three streams. The host sometimes waits.
fn program(rng: &mut Rng, steps: u64) -> Vec<u8> {
    let (mut events, mut host, mut free) = (Vec::<Value>::new(), 0, [0; 3]);
    for id in 1..=steps {
        let ((call, category, name), stream) = (KINDS[rng.usize(..5)], rng.usize(..3));
        let start = free[stream].max(host + 6) + rng.u64(..30);
        free[stream] = start + rng.u64(1..400);
        let returned = if call == "cudaMemcpy" { free[stream] + 3 } else { host + 4 };
        events.push(json!({"ph": "X", "cat": "cuda_runtime", "name": call, "pid": 9, "tid": 9, "ts": host, "dur": returned - host, "args": {"correlation": id}}));
        events.push(json!({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, "ts": start, "dur": free[stream] - start,
            "args": {"device": 0, "stream": stream, "correlation": id, "bytes": 1u64 << rng.u32(..26)}}));
        // The frames overlap at random, as no real stack does.
        let (category, name) = FRAMES[rng.usize(..FRAMES.len())];
        events.push(json!({"ph": "X", "cat": category, "name": name, "pid": 9, "tid": 9, "ts": host + rng.u64(..200), "dur": rng.u64(..900)}));
        host = returned + rng.u64(1..150);
    }
    json!({"traceEvents": events}).to_string().into_bytes()
}

#[test]
fn an_unchanged_replay_is_exact_and_the_split_adds_up() {
    for seed in 0..200 {
        let trace = read_one(&program(&mut Rng::with_seed(seed), 40)[..]).unwrap();
        let result = report("", &trace, None, &[]);
        let span = result.devices[0].span_ns;
        assert_eq!(
            (trace.activities.len(), replayed_span(&trace), result.split.span()),
            (40, span, span),
            "seed {seed}"
        );
        let idle = result.idle;
        let explained = idle.launch_bound_ns + idle.host_work_ns + idle.gpu_shared_ns;
        assert_eq!(explained + idle.unknown_ns, result.split.host_ns, "seed {seed}");
    }
}

#[test]
fn each_longer_prefix_holds_no_less() {
    let (whole, mut held) = (program(&mut Rng::with_seed(1), 4), 0);
    for length in 0..whole.len() - 2 {
        let count = read_one(&whole[..length]).map_or(0, |trace| {
            assert_eq!(trace.warnings.len(), 1, "{length}");
            trace.activities.len()
        });
        assert!(count >= held, "{length}");
        held = count;
    }
    assert!(held >= 3);
}

#[test]
fn damage_never_panics() {
    let pieces = [
        "\"",
        "\\",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "-",
        ".",
        "e18",
        "e-9",
        "999999999999",
        "9999999999999999999",
        "\0",
        "null",
    ];
    let mut read = 0;
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = program(&mut rng, 6);
        for _ in 0..rng.usize(1..6) {
            let from = rng.usize(..bytes.len());
            // Half of the changes go to numbers, which is where the arithmetic is.
            let digit = bytes[from..].iter().position(u8::is_ascii_digit).filter(|_| rng.bool());
            let at = digit.map_or(from, |offset| from + offset + 1).min(bytes.len() - 1);
            bytes.splice(at..at + rng.usize(..2), rng.choice(pieces).unwrap().bytes());
        }
        let Ok(trace) = read_one(&bytes[..]) else { continue };
        let result = report("", &trace, None, &[]);
        to_html("", &document(&result, Some(Timeline::of(&trace, &result))));
        assert!(
            serde_json::from_str::<Value>(&to_perfetto(&result, &trace)).is_ok(),
            "seed {seed}"
        );
        read += 1;
    }
    assert!(read > 1000, "{read}");
}

#[test]
fn input_past_the_limits_is_refused() {
    for value in ["[".repeat(MAX_DEPTH + 1), format!("\"{}", "a".repeat(MAX_VALUE + (8 << 20)))] {
        let text = format!("{{\"traceEvents\": [{{\"args\": {value}");
        assert!(matches!(read_one(text.as_bytes()), Err(Error::PastLimits)));
    }
}

/// Records that no recorder would write, in chunks whose checksums hold.
#[test]
fn a_random_recording_never_panics() {
    let texts = [
        "cuMemcpyHtoD_v2",
        "cuCtxSynchronize",
        "cuMemAllocManaged",
        "cuMemHostAlloc",
        "_Z1fv",
        "nccl",
    ];
    let mut activities = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let names = (0..).zip(texts).map(|(id, text)| Record::Name { id, text: text.into() });
        let mut chunk = Chunk::of(names.chain([Record::Hashing]));
        let scale = rng.u32(8..64);
        let mut wide = || match rng.u8(..20) {
            0 => u64::MAX >> rng.u32(..4),
            _ => rng.u64(..1 << scale),
        };
        for _ in 0..40 {
            let [time, kind, id, caller, text] = [(); 5].map(|()| wide());
            let [id, caller, text] = [id, caller, text].map(|id| (id % 7) as u32);
            let location = [
                Location::User(text),
                Location::Library(text),
                Location::Builtin(text),
                Location::Address { file: text, offset: 1 },
            ][(kind / 32 % 4) as usize];
            let sampling = match kind % 32 {
                0..12 => Record::Frame { id, caller: Some(caller), location },
                12 => Record::Functions {
                    file: text,
                    offset: 1,
                    functions: vec![("f".into(), true); 2],
                },
                13 => [Record::Resumed, Record::Paused][id as usize % 2].clone(),
                14 => Record::Window(
                    serde_json::to_string(&WindowSummary {
                        start_ns: wide() as i64,
                        host_ns: wide() as i64,
                        ..Default::default()
                    })
                    .unwrap(),
                ),
                _ => Record::Sample { thread: caller % 3, frame: Some(id) },
            };
            if seed % 2 == 0 {
                chunk.push(time as i64, &sampling);
            }
            let [time, duration, address, bytes] = [(); 4].map(|()| wide());
            let [kind, name, device, stream, correlation, thread] =
                [8 + seed % 3, 7, 2, 3, 30, 2].map(|limit| (wide() % limit) as u32);
            let work = GpuWork { duration, device, stream, correlation };
            let key = RangeKey::Numbered(stream.into());
            let record = match kind {
                0 => Record::Kernel { work, name },
                1 | 2 => {
                    Record::Copy { work, kind: name as u8 % 3, from: 1, to: stream as u8, bytes }
                }
                3 => Record::Migration { duration, device, kind: stream as u8, address, bytes },
                4 => Record::RangeStart { key, thread, name },
                5 => Record::RangeEnd { key },
                7 if thread == 0 => {
                    Record::FileSource { correlation, file: bytes % 3, offset: address }
                }
                8 => Record::Hashed(Hashed {
                    duration,
                    correlation,
                    bytes,
                    hash: std::num::NonZeroU64::MIN,
                    was_in_stream: thread == 0,
                }),
                9 => Record::Counted(Counted {
                    device,
                    correlation,
                    name,
                    site: Some(name),
                    allocated: Allocated { system: address, device: bytes },
                    counts: [
                        SystemLoads,
                        DeviceLoads,
                        DramRead,
                        DramWritten,
                        Nanoseconds,
                        SystemRequests,
                        WarpLoads,
                    ]
                    .map(|counter| (counter, wide()))
                    .into_iter()
                    .skip(stream as usize)
                    .collect(),
                }),
                _ => Record::Call(Call {
                    duration,
                    thread,
                    function: name,
                    correlation,
                    site: Some(name),
                    takeover: (stream == 0).then_some(device),
                    memory: Some([address, bytes]),
                }),
            };
            chunk.push(time as i64, &record);
        }
        let trace = read_one(&[header(0), chunk.framed(1)].concat()).unwrap();
        let result = report("", &trace, None, &[]);
        to_html("", &document(&result, Some(Timeline::of(&trace, &result))));
        activities += trace.activities.len();
    }
    assert!(activities > 10_000, "{activities}");
}
