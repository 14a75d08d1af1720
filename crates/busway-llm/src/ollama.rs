//! Ollama's API.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use busway_data::Nanos;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    error::{Error, Result},
    http::Client,
    server::{Generation, Server},
};

pub const PORT: u16 = 11434;
/// Ollama answers a request to unload before it has finished, so this is how long to poll.
const UNLOAD_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Ollama {
    client: Client,
    model: String,
    layers: Option<u32>,
}

#[derive(Deserialize)]
struct Generated {
    #[serde(default)]
    load_duration: Nanos,
    prompt_eval_count: u64,
    prompt_eval_duration: Nanos,
    eval_count: u64,
    eval_duration: Nanos,
}

#[derive(Deserialize)]
struct Loaded {
    name: String,
    size: u64,
    #[serde(default)]
    size_vram: u64,
}

#[derive(Deserialize)]
struct Listing<T> {
    models: Vec<T>,
}

/// The address that was given, or else that in `OLLAMA_HOST`.
pub fn named_address(given: Option<&str>) -> Option<String> {
    given.map(str::to_owned).or(env::var("OLLAMA_HOST").ok().filter(|host| !host.trim().is_empty()))
}

pub fn client(given: Option<&str>, timeout: Duration) -> Result<Client> {
    Client::new(named_address(given).as_deref().unwrap_or("127.0.0.1"), PORT, timeout)
}

pub fn names(client: &Client) -> Result<Vec<String>> {
    let listing: Listing<Value> = client.request("/api/tags", None)?;
    Ok(listing
        .models
        .iter()
        .filter_map(|model| model["name"].as_str().map(str::to_owned))
        .collect())
}

pub fn show<T: DeserializeOwned>(client: &Client, model: &str, is_verbose: bool) -> Result<T> {
    match client.request("/api/show", Some(json!({ "model": model, "verbose": is_verbose }))) {
        Err(Error::Refused { status: 400 | 404, address, .. }) => {
            Err(Error::InvalidRequest(format!(
                "Ollama at {address} has no {model:?}, only {:?}. Pull it first",
                names(client)?
            )))
        }
        shown => shown,
    }
}

impl Ollama {
    pub fn open(client: Client, model: &str) -> Result<Self> {
        let shown: Value = show(&client, model, false)?;
        if shown["remote_host"].is_string() {
            return Err(Error::InvalidRequest(format!(
                "{model:?} runs on another host, not on this Ollama. Give a local model"
            )));
        }
        let info = &shown["model_info"];
        let blocks = info["general.architecture"]
            .as_str()
            .and_then(|kind| info[format!("{kind}.block_count")].as_u64());
        let layers = blocks.and_then(|blocks| u32::try_from(blocks).ok()?.checked_add(1));
        Ok(Self { client, model: model.to_owned(), layers })
    }

    /// A name may leave out its registry and `:latest`.
    fn is_ours(&self, listed: &str) -> bool {
        let short = |name: &str| {
            let name = name.to_lowercase();
            name.trim_start_matches("registry.ollama.ai/")
                .trim_start_matches("library/")
                .trim_end_matches(":latest")
                .to_owned()
        };
        short(listed) == short(&self.model)
    }
}

impl Server for Ollama {
    fn name(&self) -> &'static str {
        "Ollama"
    }

    fn layers(&self) -> Option<u32> {
        self.layers
    }

    fn generate(&self, prompt: &str, tokens: u32, gpu_layers: Option<u32>) -> Result<Generation> {
        let mut options = json!({ "num_predict": tokens });
        if let Some(layers) = gpu_layers {
            options["num_gpu"] = layers.into();
        }
        let body = json!({ "model": self.model, "prompt": prompt, "raw": true, "stream": false, "options": options });
        let done: Generated = self.client.request("/api/generate", Some(body))?;
        Ok(Generation {
            load: Some(done.load_duration),
            prompt: (done.prompt_eval_count, done.prompt_eval_duration),
            reply: (done.eval_count, done.eval_duration),
        })
    }

    fn memory_use(&self) -> Result<Option<[u64; 2]>> {
        let listing: Listing<Loaded> = self.client.request("/api/ps", None)?;
        Ok(listing
            .models
            .iter()
            .find(|model| self.is_ours(&model.name))
            .map(|model| [model.size, model.size_vram]))
    }

    fn unload(&self) -> Result<bool> {
        let (started, body) =
            (Instant::now(), json!({ "model": self.model, "keep_alive": 0, "stream": false }));
        self.client.request::<Value>("/api/generate", Some(body))?;
        while self.memory_use()?.is_some() {
            if started.elapsed() > UNLOAD_TIMEOUT {
                return Err(Error::InvalidRequest(format!(
                    "{:?} stays loaded, so someone is using it. Try again when it is idle",
                    self.model
                )));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(true)
    }
}
