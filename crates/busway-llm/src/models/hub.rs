//! A model on the Hugging Face hub, of whose files only the starts are fetched.

use std::{
    collections::BTreeSet,
    env, fs,
    io::{self, BufReader, Cursor, Read},
    path::PathBuf,
    thread,
};

use busway_tensors::safetensors::{self as stored, read_index};
use serde::{Deserialize, de::DeserializeOwned};
use ureq::Agent;
use url::Url;

use super::{
    describe::{Architecture, Header, Tensor},
    gguf, local, safetensors,
};
use crate::{
    error::{Result, unreadable_model},
    http,
};

pub const PREFIXES: [&str; 5] =
    ["https://huggingface.co/", "https://hf.co/", "huggingface.co/", "hf.co/", "hf://"];
const HUB: &str = "https://huggingface.co";
const INDEX: &str = "model.safetensors.index.json";
/// Ollama and llama.cpp pick this one too.
const USUAL_QUANTISATION: &str = "q4_k_m";
const MAX_JSON: u64 = 100_000_000;
const FIRST_RANGE: u64 = 1 << 17;
const MAX_REDIRECTS: usize = 5;
const PARALLEL_REQUESTS: usize = 8;

type Fetched<T> = std::result::Result<T, String>;

struct Repo {
    agent: Agent,
    hub: Url,
    token: Option<String>,
    name: [String; 2],
    revision: String,
}

/// `owner/repo`, perhaps with `:QUANTISATION`, or the URL of a repo or of a file in one.
pub fn read(name: &str) -> Result<Header> {
    let fetch = || {
        let path = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        let path = path.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
        let (path, tag) = path.split_once(':').unwrap_or((path, ""));
        let (repo, file) = match path.splitn(5, '/').collect::<Vec<_>>()[..] {
            _ if tag.starts_with("//") => {
                return Err(
                    "only huggingface.co's URLs are read. For a mirror, set HF_ENDPOINT".to_owned()
                );
            }
            [owner, repo] => (Repo::new(owner, repo, "main")?, ""),
            [owner, repo, "tree" | "blob" | "resolve", revision, ref file @ ..] => {
                (Repo::new(owner, repo, revision)?, file.first().copied().unwrap_or_default())
            }
            _ => return Err("it is neither a local file nor OWNER/REPO".to_owned()),
        };
        repo.read(file, tag)
    };
    fetch().map_err(|reason| unreadable_model(name, reason))
}

/// The saved token is sent only to huggingface.co. `HF_TOKEN` is sent to whichever endpoint is set.
fn token(is_the_hub: bool) -> Option<String> {
    let path = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let file = || {
        path("HF_TOKEN_PATH").or_else(|| {
            Some(path("HF_HOME").or_else(|| Some(cache()?.join("huggingface")))?.join("token"))
        })
    };
    let saved = || is_the_hub.then(file).flatten().and_then(|file| fs::read_to_string(file).ok());
    let set = env::var("HF_TOKEN").ok().filter(|token| !token.trim().is_empty());
    set.or_else(saved).map(|token| token.trim().to_owned())
}

impl Repo {
    fn new(owner: &str, repo: &str, revision: &str) -> Fetched<Self> {
        let endpoint = env::var("HF_ENDPOINT").ok().filter(|endpoint| !endpoint.trim().is_empty());
        let hub = Url::parse(endpoint.as_deref().unwrap_or(HUB))
            .ok()
            .filter(|hub| ["http", "https"].contains(&hub.scheme()));
        let hub = hub.ok_or("HF_ENDPOINT is not a URL. Start it with https://")?;
        Ok(Self {
            agent: http::agent(hub.host_str().unwrap_or_default(), http::METADATA_TIMEOUT),
            token: token(hub.origin().ascii_serialization() == HUB),
            hub,
            name: [owner, repo].map(str::to_owned),
            revision: revision.to_owned(),
        })
    }

    fn read(&self, file: &str, tag: &str) -> Fetched<Header> {
        #[derive(Deserialize)]
        struct Listing {
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        if file.ends_with(".gguf") {
            return self.read_gguf(file);
        }
        let [owner, repo] = &self.name;
        let revision = ["revision", &self.revision].into_iter().filter(|_| self.revision != "main");
        let listing: Listing =
            self.json(self.url(["api", "models", owner, repo].into_iter().chain(revision)))?;
        let names: Vec<_> = listing.siblings.into_iter().map(|file| file.rfilename).collect();
        let has = |name: &str| names.iter().any(|found| found == name);
        let wanted =
            if tag.is_empty() || tag == "latest" { String::new() } else { tag.to_lowercase() };
        if wanted.is_empty() && (has(INDEX) || has("model.safetensors")) {
            return self.read_safetensors(has(INDEX), has(safetensors::CONFIG));
        }
        let mut models = local::gguf_models(&names);
        models.retain(|model| model.starts_with(file));
        let tag = if wanted.is_empty() && models.len() > 1 { USUAL_QUANTISATION } else { &wanted };
        // Q6_K is not Q6_K_L, and F16 is not BF16.
        let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
        let fitting: Vec<_> = models
            .iter()
            .filter(|model| tag.is_empty() || words(model).contains(&words(tag)))
            .collect();
        match fitting[..] {
            [model] => self.read_gguf(model),
            _ if models.is_empty() => {
                Err("it has no GGUF file, and no model.safetensors".to_owned())
            }
            _ => Err(format!(
                "it has {models:?}. Add the quantisation of one, as in {owner}/{repo}:Q8_0"
            )),
        }
    }

    fn read_gguf(&self, file: &str) -> Fetched<Header> {
        gguf::join(in_parallel(&gguf::files_of(file), |name| {
            gguf::read(BufReader::new(self.open(name)))
        })?)
    }

    fn read_safetensors(&self, has_index: bool, has_config: bool) -> Fetched<Header> {
        let files: BTreeSet<_> = match has_index {
            true => read_index(&self.get(self.file(INDEX), None)?[..])
                .map_err(|error| format!("{INDEX}: {error}"))?
                .into_values()
                .collect(),
            false => ["model.safetensors".to_owned()].into(),
        };
        let tensors_of = |name: &str| -> Fetched<Vec<Tensor>> {
            let header = stored::Header::read(self.open(name));
            let tensors = header.map_err(|error| format!("{name}: {error}"))?.tensors.into_iter();
            Ok(tensors
                .map(|info| safetensors::tensor(&info.name, &info.shape, info.size))
                .collect())
        };
        let tensors =
            in_parallel(&Vec::from_iter(files), tensors_of)?.into_iter().flatten().collect();
        let config =
            has_config.then(|| self.get(self.file(safetensors::CONFIG), None)).transpose()?;
        Ok(Header {
            tensors,
            architecture: config
                .map_or(Ok(Architecture::default()), |config| safetensors::architecture(&config))?,
        })
    }

    fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.hub.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(parts);
        url
    }

    fn file(&self, name: &str) -> Url {
        self.url(
            [&self.name[0], &self.name[1], "resolve", &self.revision]
                .into_iter()
                .chain(name.split('/')),
        )
    }

    fn open(&self, name: &str) -> RemoteFile<'_> {
        RemoteFile {
            repo: self,
            url: self.file(name),
            fetched: 0,
            held: Cursor::default(),
            has_ended: false,
        }
    }

    fn json<T: DeserializeOwned>(&self, url: Url) -> Fetched<T> {
        serde_json::from_slice(&self.get(url, None)?)
            .map_err(|error| format!("the hub's answer is not as expected ({error})"))
    }

    /// `range` is a start and a length. Redirects lead to other hosts, which never get the token.
    fn get(&self, mut url: Url, range: Option<[u64; 2]>) -> Fetched<Vec<u8>> {
        for _ in 0..=MAX_REDIRECTS {
            let (mut request, host) =
                (self.agent.get(url.as_str()), url.host_str().unwrap_or_default().to_owned());
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.hub.origin()) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some([start, len]) = range {
                request = request.header("Range", format!("bytes={start}-{}", start + len - 1));
            }
            let mut response =
                request.call().map_err(|error| format!("{host} cannot be reached ({error})"))?;
            let next = response
                .headers()
                .get("Location")
                .and_then(|next| url.join(next.to_str().ok()?).ok());
            let [start, len] = range.unwrap_or([0, MAX_JSON]);
            let skipped = match (response.status().as_u16(), next) {
                (206, _) => 0,
                // It ignores ranges.
                (200, _) => start,
                (416, _) => return Ok(Vec::new()),
                (300..=399, Some(next)) => {
                    url = next;
                    continue;
                }
                (status @ (401 | 403 | 404), _) => {
                    return Err(format!(
                        "{host} has no such model or file, or denies access to it (status {status}). For a gated or private one, set HF_TOKEN"
                    ));
                }
                (status, _) => {
                    return Err(format!("{host} answered with status {status}. Try again later"));
                }
            };
            let (mut body, mut bytes) = (response.body_mut().as_reader(), Vec::new());
            let read = io::copy(&mut body.by_ref().take(skipped), &mut io::sink())
                .and_then(|_| body.take(len).read_to_end(&mut bytes));
            return read
                .map(|_| bytes)
                .map_err(|error| format!("{host} closed the connection ({error})"));
        }
        Err("the hub keeps redirecting".to_owned())
    }
}

/// Reads a remote file from its start, in growing ranges, since a header does not say how long it
/// is.
struct RemoteFile<'a> {
    repo: &'a Repo,
    url: Url,
    fetched: u64,
    held: Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Read for RemoteFile<'_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        if self.held.position() == self.held.get_ref().len() as u64 && !self.has_ended {
            let len = (3 * self.fetched).clamp(FIRST_RANGE, 64 * FIRST_RANGE);
            let bytes = self
                .repo
                .get(self.url.clone(), Some([self.fetched, len]))
                .map_err(io::Error::other)?;
            (self.fetched, self.has_ended) = (self.fetched + len, (bytes.len() as u64) < len);
            self.held = Cursor::new(bytes);
        }
        self.held.read(to)
    }
}

fn in_parallel<T: Send>(
    names: &[String],
    read: impl Fn(&str) -> Fetched<T> + Sync,
) -> Fetched<Vec<T>> {
    let mut all = Vec::new();
    for some in names.chunks(PARALLEL_REQUESTS) {
        thread::scope(|scope| {
            let threads: Vec<_> = some.iter().map(|name| scope.spawn(|| read(name))).collect();
            threads.into_iter().try_for_each(|thread| {
                thread.join().expect("it does not panic").map(|one| all.push(one))
            })
        })?;
    }
    Ok(all)
}
