//! Times one model: as the server places it, with its layers swept, and under several requests.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use busway_data::{
    Bytes, Nanos,
    experiments::{Concurrent, Llm, Placement},
    measurement::{Cause, Failure, Key},
    stats::Timing,
};
use serde_json::Value;

use crate::{
    error::{Error, Result},
    http::Client,
    llama_server::LlamaServer,
    ollama::{self, Ollama},
    server::{Generation, Server},
};

const LLAMA_SERVER_PORT: u16 = 8080;
const SAMPLES: usize = 3;
/// Each number makes about five tokens. From 32 tokens, llama.cpp copies offloaded weights over
/// PCIe.
const PROMPT_NUMBERS: u32 = 100;
const REPLY_TOKENS: u32 = 32;
/// A model may end its reply early, and a very short one times mostly the request.
const MIN_REPLY: u64 = 4;
const MAX_TRIES: usize = 4;
/// Percentages of the layers, closer together where a first spill would be.
const SWEEP: [u64; 5] = [100, 90, 75, 50, 0];
const REQUESTS: [u32; 4] = [1, 2, 4, 8];

pub struct BenchOptions<'a> {
    pub model: &'a str,
    /// By default `OLLAMA_HOST`, or else each server's usual port on this machine.
    pub server: Option<&'a str>,
    /// Counts of layers on the GPU, in place of the usual sweep.
    pub gpu_layers: &'a [u32],
    /// The time limit of each request.
    pub timeout: Duration,
    pub progress: &'a dyn Fn(usize, usize, &str),
}

/// Also returns the steps that the server refused, such as more layers than fit.
pub fn bench(options: &BenchOptions<'_>) -> Result<(Llm, Vec<Failure>)> {
    let server = &*connect(options)?;
    let (layers, progress) = (server.layers(), options.progress);
    if let Some(&most) =
        options.gpu_layers.iter().max().filter(|&&most| layers.is_none_or(|all| most > all))
    {
        return Err(Error::InvalidRequest(match layers {
            Some(all) => format!("the model has {all} layers, not {most}. Lower --gpu-layers"),
            None => "this server cannot move the model's layers. Leave --gpu-layers out".to_owned(),
        }));
    }
    let mut failures = Vec::new();
    let mut record_if_refused = |case: String, error| match error {
        Error::Refused { .. } => {
            failures.push(Failure {
                key: Key::new(&case, None),
                cause: Cause::CannotRun,
                reason: error.to_string(),
            });
            Ok(())
        }
        _ => Err(error),
    };

    progress(0, 1, "llm");
    let usual = measure_placement(server, None, SAMPLES)?;
    let mut concurrency = Vec::new();
    for (done, requests) in REQUESTS.into_iter().enumerate() {
        progress(done, REQUESTS.len(), "llm/requests");
        let found = measure_concurrent(server, requests).map(|found| concurrency.push(found));
        found.or_else(|error| record_if_refused(format!("llm/requests/{requests}"), error))?;
    }
    let mut counts: BTreeSet<_> = options.gpu_layers.iter().copied().collect();
    if let Some(all) = layers.filter(|_| counts.is_empty() && usual.bytes_in_vram > Some(Bytes(0)))
    {
        counts.extend(SWEEP.map(|percent| (u64::from(all) * percent / 100) as u32));
    }
    let mut sweep = Vec::new();
    let swept = counts.iter().enumerate().try_for_each(|(done, &count)| {
        progress(done, counts.len(), "llm/layers");
        let found = measure_placement(server, Some(count), 1).map(|found| sweep.push(found));
        found.or_else(|error| record_if_refused(format!("llm/layers/{count}"), error))
    });
    // The model is unloaded so that its next user does not get our layer placement.
    swept.and(server.unload())?;
    let (server, model) = (server.name().to_owned(), options.model.to_owned());
    Ok((Llm { server, model, layers, usual, sweep, concurrency }, failures))
}

fn connect(options: &BenchOptions<'_>) -> Result<Box<dyn Server>> {
    let open = |address: &str, port| -> Result<Box<dyn Server>> {
        let client = Client::new(address, port, options.timeout)?;
        match client.request::<Value>("/api/version", None) {
            Ok(answer) if answer["version"].is_string() => {
                Ok(Box::new(Ollama::open(client, options.model)?))
            }
            Ok(_) | Err(Error::Refused { status: 404, .. } | Error::UnexpectedResponse(..)) => {
                Ok(Box::new(LlamaServer::open(client, options.model)?))
            }
            Err(error) => Err(error),
        }
    };
    match ollama::named_address(options.server).as_deref() {
        Some(address) => open(address, ollama::PORT),
        None => open("127.0.0.1", ollama::PORT).or_else(|first| match first {
            Error::Unreachable(ollama, _) => {
                open("127.0.0.1", LLAMA_SERVER_PORT).map_err(|second| match second {
                    Error::Unreachable(other, cause) => {
                        Error::Unreachable(format!("{ollama} or {other}"), cause)
                    }
                    _ => second,
                })
            }
            _ => Err(first),
        }),
    }
}

/// A sequence of numbers for the model to continue. Each differs, or the prompt cache would skip
/// the prefill.
fn prompt(numbers: u32) -> String {
    let first = fastrand::u32(1000..9000);
    let count: Vec<_> = (first..first + numbers).map(|number| number.to_string()).collect();
    format!("{}: {},", fastrand::u32(..), count.join(", "))
}

/// Retries until the token counts show that the server did the work.
fn generate(server: &dyn Server, numbers: u32, gpu_layers: Option<u32>) -> Result<Generation> {
    for _ in 0..MAX_TRIES {
        let done = server.generate(&prompt(numbers), REPLY_TOKENS, gpu_layers)?;
        if done.prompt.0 >= u64::from(numbers)
            && done.reply.0 >= MIN_REPLY
            && done.prompt.1.min(done.reply.1).0 > 0
        {
            return Ok(done);
        }
    }
    Err(Error::InvalidRequest(format!(
        "the model keeps cutting the prompt or its reply short. Give one that continues text, with a context of {} tokens or more",
        10 * PROMPT_NUMBERS
    )))
}

fn time_per_token((count, time): (u64, Nanos)) -> Nanos {
    Nanos((time.0 / count.max(1)).max(1))
}

fn timing(times: impl Iterator<Item = Nanos>) -> Timing {
    Timing::of(&times.collect::<Vec<_>>()).expect("there are samples")
}

fn measure_placement(
    server: &dyn Server,
    gpu_layers: Option<u32>,
    loads: usize,
) -> Result<Placement> {
    let mut load_times = Vec::new();
    for _ in 0..loads {
        let was_unloaded = server.unload()?;
        // This request is also the warm-up.
        load_times
            .extend(server.generate(&prompt(1), 2, gpu_layers)?.load.filter(|_| was_unloaded));
    }
    let runs = (0..SAMPLES)
        .map(|_| generate(server, PROMPT_NUMBERS, gpu_layers))
        .collect::<Result<Vec<_>>>()?;
    let memory_use = server.memory_use()?;
    Ok(Placement {
        gpu_layers,
        load: Timing::of(&load_times),
        bytes: memory_use.map(|bytes| Bytes(bytes[0])),
        bytes_in_vram: memory_use.map(|bytes| Bytes(bytes[1])),
        prompt_tokens: runs[0].prompt.0,
        prefill: timing(runs.iter().map(|run| time_per_token(run.prompt))),
        decode: timing(runs.iter().map(|run| time_per_token(run.reply))),
    })
}

fn measure_concurrent(server: &dyn Server, requests: u32) -> Result<Concurrent> {
    let round = |_| {
        let started = Instant::now();
        let tokens = thread::scope(|scope| {
            let request = || server.generate(&prompt(4), REPLY_TOKENS, None);
            let all: Vec<_> = (0..requests).map(|_| scope.spawn(request)).collect();
            let mut done =
                all.into_iter().map(|request| request.join().expect("it does not panic"));
            done.try_fold(0u64, |sum, done| Ok(sum.saturating_add(done?.reply.0)))
        });
        tokens.map(|tokens| time_per_token((tokens, started.elapsed().into())))
    };
    let rounds = (0..SAMPLES).map(round).collect::<Result<Vec<_>>>()?;
    Ok(Concurrent { requests, token: timing(rounds.into_iter()) })
}
