//! `--format` and `-o`, and messages on stderr.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, bail};
use busway_render::printable;
use clap::{Args, ValueEnum};
use serde::Serialize;

const SCHEMA: u32 = 1;

/// Formats that a file name can ask for and these commands do not write.
const OTHER_FORMATS: [&str; 3] = ["html", "htm", "csv"];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub struct Output {
    /// The result's format [default: text, or what the extension of -o implies]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Write the result to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    schema: u32,
    #[serde(flatten)]
    result: &'a T,
}

impl Output {
    pub fn has_file(&self) -> bool {
        self.output.is_some()
    }

    pub fn is_json(&self) -> bool {
        self.format.map_or_else(|| self.has_extension("json"), |format| format == Format::Json)
    }

    fn has_extension(&self, wanted: &str) -> bool {
        let extension = self.output.as_deref().and_then(|path| path.extension());
        extension.is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
    }

    /// Fails now, before any long work, if the result could not be written. Changes no file's contents.
    pub fn check(&self) -> anyhow::Result<()> {
        let Some(path) = &self.output else { return Ok(()) };
        if self.format.is_none() && OTHER_FORMATS.iter().any(|other| self.has_extension(other)) {
            bail!(
                "this command writes text or JSON, which {path:?} is not. Name a .txt or .json file"
            );
        }
        // Opening and closing a pipe would end it for its reader.
        if !path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            File::options()
                .append(true)
                .create(true)
                .open(path)
                .with_context(|| self.cannot_write())?;
        }
        Ok(())
    }

    /// Writes the result to the file, or else to `stream`.
    pub fn write<T: Serialize>(
        &self,
        result: &T,
        text: impl FnOnce(&T) -> String,
        mut stream: impl Write,
    ) -> anyhow::Result<()> {
        let content = if self.is_json() {
            serde_json::to_string_pretty(&Versioned { schema: SCHEMA, result })? + "\n"
        } else {
            text(result)
        };
        match &self.output {
            Some(path) => fs::write(path, content).with_context(|| self.cannot_write()),
            None => match stream.write_all(content.as_bytes()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                result => result.context("cannot write the result"),
            },
        }
    }

    fn cannot_write(&self) -> String {
        format!(
            "cannot write {:?}. Give -o a file in a writable folder",
            self.output.clone().unwrap_or_default()
        )
    }
}

/// Tells the user something on stderr. Unlike `eprintln!`, it survives a closed one.
pub fn notice(message: impl Display) {
    let _ = writeln!(io::stderr(), "busway: {}", printable(&message.to_string()));
}
