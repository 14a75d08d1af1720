//! `busway bench llm`, on the real servers' CPU builds and on mocks that misbehave.

use std::{
    process::Command,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde_json::{Value, json};

use crate::{
    common::{busway_with, json, printed},
    report::refusal,
    servers::{Server, listen, mock_json_server},
};

fn bench(address: &str, words: &str) -> Command {
    busway_with(&format!("bench llm --server {address} {words}"))
}

#[track_caller]
fn assert_measured(llm: &Value) {
    let usual = &llm["usual"];
    assert!(
        usual["prompt_tokens"].as_u64() > Some(400) && usual["decode"]["samples"] == 3,
        "{llm}"
    );
    assert!(
        usual["decode_tok_per_s"].as_f64() > Some(0.0) && llm["concurrency"][3]["requests"] == 8
    );
}

#[test]
fn ollama_is_timed_swept_and_left_unloaded() {
    let server = Server::ollama();
    let sweep = || {
        json(busway_with("bench llm --model Tiny --gpu-layers 3,0").env("OLLAMA_HOST", &server.2))
    };
    // On a busy machine, Ollama itself now and then refuses one step.
    let result =
        Some(sweep()).filter(|result| result["failures"] == json!([])).unwrap_or_else(sweep);
    let llm = &result["llm"];
    assert_measured(llm);
    assert!(
        llm["layers"] == 3
            && llm["usual"]["vram_share"].is_f64()
            && llm["usual"]["load"]["samples"] == 3
    );
    assert_eq!(
        [0, 1].map(|step| &llm["sweep"][step]["gpu_layers"]),
        [0, 3],
        "{}",
        result["failures"]
    );
    assert!(result["failures"] == json!([]) && !server.run_ollama(&["ps"]).contains("tiny"));
    assert!(refusal(&mut bench(&server.2, "--model other"), 2).contains("only [\"tiny:latest\"]"));
    assert!(
        refusal(&mut bench(&server.2, "--model tiny --gpu-layers 4"), 2).contains("has 3 layers")
    );
}

#[test]
fn llama_server_is_timed_and_its_run_is_saved() {
    test_support::needs_tool("llama-server", &["--version"]);
    let mut serve = Command::new("llama-server");
    serve.args(["--model", "tiny.gguf", "--threads", "1", "--ctx-size", "8192"]);
    let server = Server::start(serve, |serve, address| {
        _ = serve.args(["--port", address.split_once(':').unwrap().1])
    });
    let saved = server.1.path().join("saved.json");
    let llm =
        &json(bench(&format!("http://{}/v1", server.2), "--model tiny --save").arg(&saved))["llm"];
    assert_measured(llm);
    assert!(
        llm["server"] == "llama-server"
            && llm["usual"]["load"].is_null()
            && llm["sweep"] == json!([])
    );
    assert!(
        printed(busway_with("bench llm --machine").arg(saved).output().unwrap())
            .starts_with("tiny on llama-server prefills")
    );
    assert!(refusal(&mut bench(&server.2, "--model other"), 2).contains("tiny.gguf"));
}

#[test]
fn a_model_on_the_gpu_is_swept_unasked_and_a_refused_step_is_listed() {
    let in_vram = AtomicU64::new(u64::MAX);
    let address = mock_json_server(move |request| {
        let body: Value =
            serde_json::from_str(request.split_once("\r\n\r\n")?.1).unwrap_or_default();
        let layers = body["options"]["num_gpu"].as_u64().unwrap_or(10);
        Some(match request.split(' ').nth(1)? {
            "/api/version" => (200, json!({"version": "1"})),
            "/api/show" => {
                (200, json!({"model_info": {"general.architecture": "x", "x.block_count": 19}}))
            }
            "/api/ps" if in_vram.load(Relaxed) == u64::MAX => (200, json!({"models": []})),
            "/api/ps" => (
                200,
                json!({"models": [{"name": "m:latest", "size": 20, "size_vram": in_vram.load(Relaxed)}]}),
            ),
            _ if layers == 20 => (500, json!({"error": "out of memory"})),
            _ => {
                in_vram.store(if body["keep_alive"] == 0 { u64::MAX } else { layers }, Relaxed);
                (
                    200,
                    json!({"prompt_eval_count": 500, "prompt_eval_duration": 1000, "eval_count": 10, "eval_duration": (30 - layers) * 1000}),
                )
            }
        })
    });
    let result = json(&mut bench(&address, "--model m"));
    let sweep = result["llm"]["sweep"].as_array().unwrap();
    assert!(sweep.iter().map(|step| &step["vram_share"]).eq(&[0.0, 0.5, 0.75, 0.9]));
    assert!(
        result["failures"][0]["case"] == "llm/layers/20"
            && result["advice"][0]["command"] == "/set parameter num_gpu 18"
    );
}

#[test]
fn a_server_that_is_absent_slow_or_failing_is_named() {
    let (_silent, slow) = listen();
    for (address, cause) in [
        // Nothing can listen on port 0.
        ("127.0.0.1:0".to_owned(), "Start `ollama serve`"),
        (format!("me:secret@{slow}"), "Raise --timeout"),
        (
            mock_json_server(|_| Some((503, json!({"error": {"message": "Loading\u{1b}[2J"}})))),
            "503: Loading",
        ),
        (mock_json_server(|_| Some((200, json!([])))), "does not answer as Ollama"),
        (mock_json_server(|_| None), "closed the connection"),
    ] {
        let timeout = if address.contains('@') { "200ms" } else { "1min" };
        let message = refusal(&mut bench(&address, &format!("--model m --timeout {timeout}")), 2);
        assert!(
            message.contains(cause) && !message.contains("secret") && !message.contains('\u{1b}'),
            "{message}"
        );
    }
}

#[test]
fn without_a_model_no_server_is_touched() {
    let (listener, address) = listen();
    let mut all = busway_with("bench all --only up/pinned --size 4KiB --matrix 64");
    all.env("OLLAMA_HOST", address).env("TEST_DRIVER_BUSY", "1").output().unwrap();
    assert!(listener.set_nonblocking(true).is_ok() && listener.accept().is_err());
}
