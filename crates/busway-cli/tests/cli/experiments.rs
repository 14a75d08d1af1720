//! `busway bench matmul`, `overlap`, `jitter` and `all`.

use std::{fs, process::Command};

use serde_json::{Value, json};
use test_support::on_gpu;

use crate::{
    check::SAVED_V1,
    common::{busway_with, json, printed, text},
    report::refusal,
};

fn bench(words: &str) -> Command {
    busway_with(&format!("bench {words} --load-busy"))
}

#[test]
fn all_runs_each_experiment_and_a_saved_run_shows_again() {
    let saved = tempfile::NamedTempFile::new().unwrap();
    let result = json(
        bench("all --matrix 136,64x64 --only up/pinned,device/read --size 8MiB")
            .arg("--save")
            .arg(saved.path()),
    );
    assert_eq!((&result["failures"], &result["llm"]), (&json!([]), &Value::Null));
    let products = result["matmul"]["products"].as_array().unwrap();
    assert!(products.iter().map(|row| &row["size"]).eq(&[json!(64), json!(136)]));
    assert!(products.iter().all(|row| row["gains"].as_object().unwrap().len() == 8
        && row["cpu"]["samples"].as_u64() >= Some(3)));
    assert!(
        result["matmul"]["roofs"]["link_gb_per_s"].is_f64()
            && result["matmul"]["sum"]["size"] == 136
    );
    assert_eq!(
        (&result["overlap"][8]["ratio"], &result["jitter"]["rows"][5]["pinned"]["samples"]),
        (&json!([16, 1]), &json!(240))
    );

    let again = |words: &str| {
        let mut command = busway_with(&format!("bench {words} --machine"));
        command.arg(saved.path());
        command
    };
    let (only, page) =
        (json(&mut again("overlap")), printed(again("all --format html").output().unwrap()));
    assert!(
        only["matmul"].is_null()
            && only["overlap"][3]["serial"]["median_ns"]
                == result["overlap"][3]["serial"]["median_ns"]
    );
    assert!(
        page.contains("Roofline")
            && page.rfind("<h2") < page.find("What to do on this machine")
            && !page.contains("NaN")
    );
    assert!(
        printed(again("jitter --format csv").output().unwrap())
            .contains("/jitter/rows/0/work,transfer\n")
    );
}

#[test]
fn wrong_output_fails_the_run_and_gives_no_figure() {
    test_support::needs_test_driver();
    for (words, fault) in [("matmul --matrix 64", "BAD_ARITHMETIC"), ("overlap", "BAD_LINK")] {
        let output = bench(&format!("{words} --format json"))
            .env(format!("TEST_DRIVER_{fault}"), "1")
            .output()
            .unwrap();
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            (output.status.code(), &result["failures"][0]["cause"]),
            (Some(1), &json!("wrong-bytes"))
        );
        assert_eq!((&result["matmul"], &result["overlap"]), (&Value::Null, &json!([])));
    }
}

#[test]
fn what_cannot_run_is_listed_with_its_fix() {
    let listed = |command: &mut Command, status| {
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        text(&output.stdout).replace('\n', " ")
    };
    assert!(
        listed(bench("matmul").env("BUSWAY_CUBLAS", "/no/such.so"), 3)
            .contains("Set BUSWAY_CUBLAS")
    );
    if !on_gpu() {
        assert!(
            listed(busway_with("bench overlap").env("TEST_DRIVER_BUSY", "1"), 3)
                .contains("--load-busy")
        );
        let capped =
            listed(bench("matmul --matrix 128,8192").env("TEST_DRIVER_PIN_LIMIT", "100000"), 0);
        assert!(
            capped.contains("cannot be pinned")
                && capped.contains("matmul/8192 on GPU 0: its matrices do not fit")
        );
    }
    for (words, cause) in [
        ("matmul --matrix 4,096", "no separator"),
        ("overlap --matrix 64", "bench matmul"),
        ("jitter --list", "bench link"),
        ("llm", "--model"),
    ] {
        assert!(refusal(&mut bench(words), 2).contains(cause), "{words}");
    }
}

/// Made-up times, in format 1, of a GPU on a slow link.
#[test]
fn the_advice_follows_the_figures() {
    let ms = |time: f64| json!({"median_ns": (time * 1e6) as u64, "spread": 0.01, "samples": 3});
    let workload = |size, [up, compute, down, cpu]: [f64; 4], others: Value| {
        let mut strategies = others;
        (strategies["pageable"], strategies["resident"]) = (ms(up + compute + down), ms(compute));
        json!({"size": size, "up": ms(up), "compute": ms(compute), "down": ms(down), "cpu": ms(cpu), "strategies": strategies})
    };
    let balance = |ratio: [u32; 2], overlapped| {
        let [cpu, gpu] = ratio.map(f64::from);
        json!({"ratio": ratio, "batches": 10, "cpu": ms(cpu), "copy": ms(0.0), "gpu": ms(gpu), "serial": ms(10.0 * (cpu + gpu)), "interleaved": ms(overlapped), "double_buffered": ms(overlapped)})
    };
    let trials = |work, steadier: usize| {
        let free: Vec<_> =
            (0..12).map(|round| if round < steadier { [90, 110] } else { [100, 100] }).collect();
        json!({"work": work, "has_neighbour": true, "free_ns": free, "pinned_ns": vec![[99, 101]; 12]})
    };
    let placement = |layers: Option<u32>, vram, decode| json!({"gpu_layers": layers, "load": null, "bytes": 100, "bytes_in_vram": vram, "prompt_tokens": 500, "prefill": ms(1.0), "decode": ms(decode)});
    let mut machine: Value = serde_json::from_str(SAVED_V1).unwrap();
    machine["experiments"] = json!({
        "gpu": 0,
        "products": [
            workload(256, [1.0, 0.1, 1.0, 0.5], json!({})),
            workload(1024, [2.0, 0.2, 2.0, 5.0], json!({})),
            workload(4096, [20.0, 10.0, 20.0, 300.0], json!({"pinned": ms(40.0), "engine": ms(49.0), "double-buffered": ms(30.0), "zero-copy": ms(400.0), "managed": ms(41.0)})),
        ],
        "sum": workload(4096, [20.0, 1.0, 20.0, 9.0], json!({})),
        "overlap": [balance([1, 1], 12.0), balance([16, 1], 169.0)],
        "jitter": {"allowed_cpus": "0-7", "pinned_cpus": "4-7", "trials": [trials("transfer", 12), trials("cpu", 9)]},
        "llm": {"server": "Ollama", "model": "<b>", "layers": 41, "usual": placement(None, 89, 50.0), "sweep": [placement(Some(0), 0, 200.0)], "concurrency": []},
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, machine.to_string()).unwrap();
    let result = json(busway_with("bench all --machine").arg(file.path()));

    let (matmul, near) = (&result["matmul"], |found: &Value, expected: f64| {
        (found.as_f64().unwrap() - expected).abs() < 1e-3
    });
    let large = &matmul["products"][2];
    assert!(
        near(&large["idle_share"], 0.8)
            && near(&large["tflop_per_s"], 13.744)
            && matmul["gpu_wins_from"] == 1024
    );
    assert!(
        near(&large["gains"]["double-buffered"]["recovered"], 0.5)
            && near(&large["gains"]["resident"]["speed_up"], 5.0)
    );
    assert!(
        near(&result["overlap"][0]["most_saving"], 0.45)
            && near(&result["overlap"][0]["interleaved_saving"], 0.4)
    );
    assert_eq!(
        [0, 1].map(|row| &result["jitter"]["rows"][row]["pinning"]),
        ["steadier", "not-significant"]
    );
    let ids: Vec<_> =
        result["advice"].as_array().unwrap().iter().map(|advice| &advice["id"]).collect();
    assert_eq!(
        ids,
        [
            "resident",
            "tiles",
            "zero-copy",
            "small-on-cpu",
            "light-work",
            "overlap",
            "pin-cores",
            "spill"
        ]
    );
    let page = printed(
        busway_with("bench all --format html --machine").arg(file.path()).output().unwrap(),
    );
    assert!(page.contains("--cpuset-cpus 4-7") && page.contains("&lt;b&gt; on Ollama"));
}
