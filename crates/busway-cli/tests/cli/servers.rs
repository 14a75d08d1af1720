//! LLM servers on this machine's loopback interface: real ones and mocks.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

use crate::{common::printed, tiny_model};

pub fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// A real server, with the model in its folder.
pub struct Server(Child, pub TempDir, pub String);

impl Server {
    pub fn start(mut command: Command, set_address: impl FnOnce(&mut Command, &str)) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), listen().1);
        fs::write(folder.path().join("tiny.gguf"), tiny_model::gguf()).unwrap();
        set_address(&mut command, &address);
        command
            .current_dir(&folder)
            .env("HOME", folder.path())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let (server, started) = (Self(command.spawn().unwrap(), folder, address), Instant::now());
        while !server.is_ready() {
            assert!(started.elapsed() < Duration::from_secs(120), "the server did not start");
            thread::sleep(Duration::from_millis(100));
        }
        server
    }

    /// Serves the model as `tiny`. Skips the test if Ollama is not installed.
    pub fn ollama() -> Self {
        test_support::needs_tool("ollama", &["--help"]);
        let mut serve = Command::new("ollama");
        serve.arg("serve").env("OLLAMA_NO_CLOUD", "1").env_remove("OLLAMA_MODELS");
        let server = Self::start(serve, |serve, address| _ = serve.env("OLLAMA_HOST", address));
        fs::write(server.1.path().join("Modelfile"), "FROM ./tiny.gguf\nPARAMETER num_thread 1\n")
            .unwrap();
        server.run_ollama(&["create", "tiny"]);
        server
    }

    pub fn run_ollama(&self, words: &[&str]) -> String {
        let mut command = Command::new("ollama");
        command.args(words).env("OLLAMA_HOST", &self.2).env("HOME", self.1.path());
        printed(command.current_dir(&self.1).output().unwrap())
    }

    fn is_ready(&self) -> bool {
        let mut answer = String::new();
        let asked = TcpStream::connect(&self.2).and_then(|mut stream| {
            stream.write_all(b"GET /v1/models HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
            stream.read_to_string(&mut answer)
        });
        asked.is_ok() && answer.contains(" 200 ")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SAFETY: the child is ours. Unlike a kill, this lets Ollama end its runners.
        unsafe { libc::kill(self.0.id() as i32, libc::SIGTERM) };
        let _ = self.0.wait();
    }
}

/// Answers each request with a status and JSON, or else hangs up.
pub fn mock_json_server(answer: impl Fn(&str) -> Option<(u16, Value)> + Send + 'static) -> String {
    mock_server(move |request| {
        answer(request).map(|(status, body)| (status, String::new(), body.to_string().into()))
    })
}

/// Answers each request with a status, lines of headers and a body, or else hangs up.
pub fn mock_server(
    answer: impl Fn(&str) -> Option<(u16, String, Vec<u8>)> + Send + 'static,
) -> String {
    let (listener, address) = listen();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (mut request, mut byte) = (String::new(), [0]);
            let is_whole = |request: &str| match request.split_once("\r\n\r\n") {
                Some((head, body)) => {
                    head.starts_with("GET") || serde_json::from_str::<Value>(body).is_ok()
                }
                None => false,
            };
            while !is_whole(&request) && stream.read_exact(&mut byte).is_ok() {
                request.push(byte[0].into());
            }
            if let Some((status, headers, body)) = answer(&request) {
                let head = format!(
                    "HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\n\r\n",
                    body.len()
                );
                let _ = stream.write_all(&[head.into(), body].concat());
            }
        }
    });
    address
}
