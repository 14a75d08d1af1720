//! llama-server's API. Its layer placement is fixed when it starts, and it does not report it.

use busway_data::Nanos;
use serde::Deserialize;
use serde_json::json;

use crate::{
    error::{Error, Result},
    http::Client,
    server::{Generation, Server},
};

pub struct LlamaServer {
    client: Client,
    model: String,
}

#[derive(Deserialize)]
struct Listing {
    data: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
}

#[derive(Deserialize)]
struct Completion {
    timings: Timings,
}

#[derive(Deserialize)]
struct Timings {
    prompt_n: u64,
    prompt_ms: f64,
    predicted_n: u64,
    predicted_ms: f64,
}

impl LlamaServer {
    /// `wanted` is the model's name, or a part of it or a path to it.
    pub fn open(client: Client, wanted: &str) -> Result<Self> {
        let listing: Listing = client.request("/v1/models", None)?;
        let names: Vec<_> = listing.data.into_iter().map(|model| model.id).collect();
        let part = wanted.rsplit('/').next().unwrap_or(wanted).to_lowercase();
        let fitting: Vec<_> =
            names.iter().filter(|name| name.to_lowercase().contains(&part)).collect();
        match names
            .iter()
            .find(|name| *name == wanted)
            .or(fitting.first().copied().filter(|_| fitting.len() == 1))
        {
            Some(model) => Ok(Self { model: model.clone(), client }),
            None => Err(Error::InvalidRequest(format!(
                "{} serves {names:?}. Give --model one of those",
                client.address
            ))),
        }
    }
}

impl Server for LlamaServer {
    fn name(&self) -> &'static str {
        "llama-server"
    }

    fn generate(&self, prompt: &str, tokens: u32, _: Option<u32>) -> Result<Generation> {
        let body = json!({ "model": self.model, "prompt": prompt, "n_predict": tokens, "cache_prompt": false, "ignore_eos": true });
        let Completion { timings } = self.client.request("/completion", Some(body))?;
        let time = |milliseconds: f64| Nanos((milliseconds * 1e6) as u64);
        Ok(Generation {
            load: None,
            prompt: (timings.prompt_n, time(timings.prompt_ms)),
            reply: (timings.predicted_n, time(timings.predicted_ms)),
        })
    }
}
