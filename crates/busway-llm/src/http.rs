//! JSON to and from one server, within a time limit.

use std::{io::ErrorKind, net::IpAddr, time::Duration};

use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::{
    Agent, Proxy,
    http::Uri,
    tls::{RootCerts, TlsConfig},
};

use crate::error::{Error, Result};

/// The time limit of a request for a model's headers.
pub const METADATA_TIMEOUT: Duration = Duration::from_secs(30);
/// Ollama's description of a model can hold its vocabulary.
const MAX_ANSWER: u64 = 128 << 20;
const MAX_MESSAGE: usize = 300;

/// The agent follows no redirect, and trusts the system's certificates.
pub fn agent(host: &str, timeout: Duration) -> Agent {
    let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
    let is_local = host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(is_local);
    #[allow(deprecated, reason = "the other provider needs a far larger C build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let config = Agent::config_builder()
        .timeout_global(Some(timeout))
        .http_status_as_error(false)
        .max_redirects(0)
        // llama-server closes idle connections without saying so.
        .max_idle_connections(0)
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .proxy(Proxy::try_from_env().filter(|_| !is_local));
    config.build().into()
}

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    base: String,
    /// The address without its password, for messages.
    pub address: String,
    timeout: Duration,
}

impl Client {
    /// Reads the address as `OLLAMA_HOST` is read. It may end in the `/v1` or `/api` that clients use.
    pub fn new(typed: &str, usual_port: u16, timeout: Duration) -> Result<Self> {
        let text = typed.trim().trim_matches(['"', '\'']).trim_end_matches('/');
        let text = text.trim_end_matches("/v1").trim_end_matches("/api");
        let has_scheme = text.contains("://");
        let host = if text.starts_with(':') { "localhost" } else { "" };
        let uri = if has_scheme { text.to_owned() } else { format!("http://{host}{text}") };
        let unreadable = || Error::Address(typed.rsplit('@').next().unwrap_or_default().to_owned());
        let uri: Uri = uri.parse().map_err(|_| unreadable())?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) =
            (uri.scheme_str(), uri.authority())
        else {
            return Err(unreadable());
        };
        let place = authority.as_str().rsplit('@').next().unwrap_or_default();
        if authority.port_u16().is_none() && place != authority.host() {
            return Err(unreadable());
        }
        let port = if has_scheme || authority.port().is_some() {
            String::new()
        } else {
            format!(":{usual_port}")
        };
        let end = format!("{port}{}", uri.path().trim_end_matches('/'));
        let (base, address) =
            (format!("{scheme}://{authority}{end}"), format!("{scheme}://{place}{end}"));
        Ok(Self { agent: agent(authority.host(), timeout), base, address, timeout })
    }

    /// Sends a POST if there is a body, and otherwise a GET.
    pub fn request<T: DeserializeOwned>(&self, path: &str, body: Option<Value>) -> Result<T> {
        let (url, address) = (format!("{}{path}", self.base), self.address.clone());
        let response = match body {
            Some(body) => {
                self.agent.post(url).content_type("application/json").send(body.to_string())
            }
            None => self.agent.get(url).call(),
        };
        let answer = response.and_then(|mut response| {
            Ok((
                response.status(),
                response.body_mut().with_config().limit(MAX_ANSWER).read_to_vec()?,
            ))
        });
        match answer {
            Ok((status, body)) if status.is_success() => serde_json::from_slice(&body)
                .map_err(|error| Error::UnexpectedResponse(address, format!("{path}: {error}"))),
            Ok((status, body)) => {
                Err(Error::Refused { address, status: status.as_u16(), message: message_in(&body) })
            }
            Err(ureq::Error::Timeout(_)) => Err(Error::Timeout(address, self.timeout.into())),
            Err(ureq::Error::Io(error))
                if [
                    ErrorKind::UnexpectedEof,
                    ErrorKind::ConnectionReset,
                    ErrorKind::BrokenPipe,
                ]
                .contains(&error.kind()) =>
            {
                Err(Error::Disconnected(address, error.to_string()))
            }
            Err(
                error @ (ureq::Error::Io(_)
                | ureq::Error::HostNotFound
                | ureq::Error::ConnectionFailed),
            ) => Err(Error::Unreachable(address, error.to_string())),
            Err(error) => Err(Error::UnexpectedResponse(address, error.to_string())),
        }
    }
}

/// Ollama's `error` is a string, and llama-server's is an object with a `message`.
fn message_in(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let whole = String::from_utf8_lossy(body);
    let message = json["error"].as_str().or(json["error"]["message"].as_str()).unwrap_or(&whole);
    message.trim().chars().take(MAX_MESSAGE).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        let read =
            |text| Client::new(text, 11434, Duration::ZERO).map(|client| client.address).ok();
        for text in [
            "localhost",
            " localhost:11434/ ",
            ":11434",
            "http://me:secret@localhost:11434/v1",
            "'localhost/api'",
        ] {
            assert_eq!(read(text).as_deref(), Some("http://localhost:11434"), "{text}");
        }
        assert_eq!(read("https://example.com/llm/").as_deref(), Some("https://example.com/llm"));
        assert_eq!(read("[::1]").as_deref(), Some("http://[::1]:11434"));
        assert!(
            ["", "ftp://a", "a b", "localhost:99999"].into_iter().all(|text| read(text).is_none())
        );
    }
}
