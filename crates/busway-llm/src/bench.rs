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
/// Each makes about five tokens. From 32 tokens, spilled weights cross the link.
const PROMPT_NUMBERS: u32 = 100;
const REPLY_TOKENS: u32 = 32;
/// A model may end its reply early, and a very short one times mostly the request.
const LEAST_REPLY: u64 = 4;
const MOST_TRIES: usize = 4;
/// Percentages of the layers, closer together where a first spill would be.
const SWEEP: [u64; 5] = [100, 90, 75, 50, 0];
const REQUESTS: [u32; 4] = [1, 2, 4, 8];

pub struct Question<'a> {
    pub model: &'a str,
    /// By default `OLLAMA_HOST`, or else each server's usual port on this machine.
    pub server: Option<&'a str>,
    /// Counts of layers on the GPU, in place of the usual sweep.
    pub gpu_layers: &'a [u32],
    /// For each request.
    pub patience: Duration,
    pub progress: &'a dyn Fn(usize, usize, &str),
}

/// Also gives the steps that the server refused, such as more layers than fit.
pub fn bench(question: &Question<'_>) -> Result<(Llm, Vec<Failure>)> {
    let server = &*connect(question)?;
    let (layers, progress) = (server.layers(), question.progress);
    if let Some(&most) =
        question.gpu_layers.iter().max().filter(|&&most| layers.is_none_or(|all| most > all))
    {
        return Err(Error::Unfit(match layers {
            Some(all) => format!("the model has {all} layers, not {most}. Lower --gpu-layers"),
            None => "this server cannot move the model's layers. Leave --gpu-layers out".to_owned(),
        }));
    }
    let mut failures = Vec::new();
    let mut unless_refused = |case: String, error| match error {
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
    let usual = place(server, None, SAMPLES)?;
    let mut concurrency = Vec::new();
    for (done, requests) in REQUESTS.into_iter().enumerate() {
        progress(done, REQUESTS.len(), "llm/requests");
        let found = at_once(server, requests).map(|found| concurrency.push(found));
        found.or_else(|error| unless_refused(format!("llm/requests/{requests}"), error))?;
    }
    let mut counts: BTreeSet<_> = question.gpu_layers.iter().copied().collect();
    if let Some(all) = layers.filter(|_| counts.is_empty() && usual.bytes_in_vram > Some(Bytes(0)))
    {
        counts.extend(SWEEP.map(|percent| (u64::from(all) * percent / 100) as u32));
    }
    let mut sweep = Vec::new();
    let swept = counts.iter().enumerate().try_for_each(|(done, &count)| {
        progress(done, counts.len(), "llm/layers");
        let found = place(server, Some(count), 1).map(|found| sweep.push(found));
        found.or_else(|error| unless_refused(format!("llm/layers/{count}"), error))
    });
    // Its next user must not get our placement.
    swept.and(server.unload())?;
    let (server, model) = (server.name().to_owned(), question.model.to_owned());
    Ok((Llm { server, model, layers, usual, sweep, concurrency }, failures))
}

fn connect(question: &Question<'_>) -> Result<Box<dyn Server>> {
    let open = |address: &str, port| -> Result<Box<dyn Server>> {
        let client = Client::new(address, port, question.patience)?;
        match client.ask::<Value>("/api/version", None) {
            Ok(answer) if answer["version"].is_string() => {
                Ok(Box::new(Ollama::open(client, question.model)?))
            }
            Ok(_) | Err(Error::Refused { status: 404, .. } | Error::Strange(..)) => {
                Ok(Box::new(LlamaServer::open(client, question.model)?))
            }
            Err(error) => Err(error),
        }
    };
    match ollama::named_address(question.server).as_deref() {
        Some(address) => open(address, ollama::PORT),
        None => open("127.0.0.1", ollama::PORT).or_else(|first| match first {
            Error::Absent(ollama, _) => {
                open("127.0.0.1", LLAMA_SERVER_PORT).map_err(|second| match second {
                    Error::Absent(other, cause) => {
                        Error::Absent(format!("{ollama} or {other}"), cause)
                    }
                    _ => second,
                })
            }
            _ => Err(first),
        }),
    }
}

/// A count for the model to go on with. It starts anew each time, or a cache would do the prefill.
fn prompt(numbers: u32) -> String {
    let first = fastrand::u32(1000..9000);
    let count: Vec<_> = (first..first + numbers).map(|number| number.to_string()).collect();
    format!("{}: {},", fastrand::u32(..), count.join(", "))
}

/// One whose counts show that the server did the work.
fn generate(server: &dyn Server, numbers: u32, gpu_layers: Option<u32>) -> Result<Generation> {
    for _ in 0..MOST_TRIES {
        let done = server.generate(&prompt(numbers), REPLY_TOKENS, gpu_layers)?;
        if done.prompt.0 >= u64::from(numbers)
            && done.reply.0 >= LEAST_REPLY
            && done.prompt.1.min(done.reply.1).0 > 0
        {
            return Ok(done);
        }
    }
    Err(Error::Unfit(format!(
        "the model keeps cutting the prompt or its reply short. Give one that continues text, with a context of {} tokens or more",
        10 * PROMPT_NUMBERS
    )))
}

fn each_token((count, time): (u64, Nanos)) -> Nanos {
    Nanos((time.0 / count.max(1)).max(1))
}

fn timing(times: impl Iterator<Item = Nanos>) -> Timing {
    Timing::of(&times.collect::<Vec<_>>()).expect("there are samples")
}

fn place(server: &dyn Server, gpu_layers: Option<u32>, loads: usize) -> Result<Placement> {
    let mut load_times = Vec::new();
    for _ in 0..loads {
        let was_unloaded = server.unload()?;
        // It is also the warm-up.
        load_times
            .extend(server.generate(&prompt(1), 2, gpu_layers)?.load.filter(|_| was_unloaded));
    }
    let runs = (0..SAMPLES)
        .map(|_| generate(server, PROMPT_NUMBERS, gpu_layers))
        .collect::<Result<Vec<_>>>()?;
    let residence = server.residence()?;
    Ok(Placement {
        gpu_layers,
        load: Timing::of(&load_times),
        bytes: residence.map(|bytes| Bytes(bytes[0])),
        bytes_in_vram: residence.map(|bytes| Bytes(bytes[1])),
        prompt_tokens: runs[0].prompt.0,
        prefill: timing(runs.iter().map(|run| each_token(run.prompt))),
        decode: timing(runs.iter().map(|run| each_token(run.reply))),
    })
}

fn at_once(server: &dyn Server, requests: u32) -> Result<Concurrent> {
    let round = |_| {
        let started = Instant::now();
        let tokens = thread::scope(|scope| {
            let ask = || server.generate(&prompt(4), REPLY_TOKENS, None);
            let all: Vec<_> = (0..requests).map(|_| scope.spawn(ask)).collect();
            let mut done =
                all.into_iter().map(|request| request.join().expect("it does not panic"));
            done.try_fold(0u64, |sum, done| Ok(sum.saturating_add(done?.reply.0)))
        });
        tokens.map(|tokens| each_token((tokens, started.elapsed().into())))
    };
    let rounds = (0..SAMPLES).map(round).collect::<Result<Vec<_>>>()?;
    Ok(Concurrent { requests, token: timing(rounds.into_iter()) })
}
