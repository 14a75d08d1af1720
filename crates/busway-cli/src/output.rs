//! `--format`, `-o` and `--force`, and messages on stderr.

use std::{
    fmt::Display,
    io::{self, Write},
    marker::PhantomData,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use busway_files::{Inputs, OutputKind, OutputPath};
use busway_render::{Render, ToJson, printable, to_html, to_text, versioned};
use clap::{
    Args, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Html,
    Csv,
    Prometheus,
    Perfetto,
}

const EXTENSIONS: [(&str, Format); 7] = [
    ("txt", Format::Text),
    ("json", Format::Json),
    ("jsonl", Format::Json),
    ("html", Format::Html),
    ("htm", Format::Html),
    ("csv", Format::Csv),
    ("prom", Format::Prometheus),
];

/// The formats that a command writes.
pub trait Formats: Send + Sync + 'static {
    const ALL: &[Format];
}

pub struct TextOrJson;

impl Formats for TextOrJson {
    const ALL: &[Format] = &[Format::Text, Format::Json];
}

#[derive(Args)]
pub struct Output<F: Formats = TextOrJson> {
    /// The result's format [default: text, or what the extension of -o implies]
    #[arg(long, ignore_case = true, value_parser = format_parser(F::ALL))]
    format: Option<Format>,
    /// Write the result to this file; - is stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Let an output replace a recording, a trace or weights, but never an input
    #[arg(long)]
    force: bool,
    #[arg(skip)]
    formats: PhantomData<F>,
}

fn format_parser(formats: &[Format]) -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(formats.iter().filter_map(Format::to_possible_value))
        .try_map(|name| Format::from_str(&name, true))
}

impl<F: Formats> Output<F> {
    pub fn file(&self) -> Option<&Path> {
        self.output.as_deref()
    }

    pub fn format(&self) -> Format {
        let extension = self.file().and_then(Path::extension).unwrap_or_default();
        let implied = EXTENSIONS
            .iter()
            .find(|known| extension.eq_ignore_ascii_case(known.0))
            .map(|known| known.1);
        self.format.or(implied).unwrap_or(Format::Text)
    }

    /// Combines the path of `-o` or `--save` with this command's `--force`.
    pub fn path<'a>(&self, path: &'a Path, kind: OutputKind) -> OutputPath<'a> {
        OutputPath { path, kind, force: self.force }
    }

    pub fn result_path(&self) -> Option<OutputPath<'_>> {
        self.file().map(|path| self.path(path, OutputKind::Result))
    }

    /// Fails now, before any long work, if the result or what is `saved` could not be written, or
    /// would replace a file that it must not.
    pub fn check(&self, inputs: &Inputs, saved: Option<OutputPath<'_>>) -> anyhow::Result<()> {
        self.check_format()?;
        busway_files::check(&Vec::from_iter(saved.into_iter().chain(self.result_path())), inputs)
    }

    fn check_format(&self) -> anyhow::Result<()> {
        let Some(path) = self.file() else { return Ok(()) };
        if !F::ALL.contains(&self.format()) {
            let extension = |format: &Format| {
                EXTENSIONS
                    .iter()
                    .find(|known| known.1 == *format)
                    .map(|known| format!(".{}", known.0))
            };
            let known: Vec<_> = F::ALL.iter().filter_map(extension).collect();
            bail!(
                "this command cannot write the format of {path:?}. End its name in one of {}",
                known.join(", ")
            );
        }
        Ok(())
    }

    /// Writes the result to the file, or else to `stream`. `other` gives any format but JSON.
    pub fn write<T: ToJson>(
        &self,
        result: &T,
        other: impl FnOnce(Format) -> String,
        stream: impl Write,
    ) -> anyhow::Result<()> {
        let content = match self.format() {
            Format::Json => serde_json::to_string_pretty(&versioned(result))? + "\n",
            format => other(format),
        };
        match self.result_path() {
            Some(path) => path.write(&content).map(drop),
            None => write_to(stream, &content).map(drop),
        }
    }
}

/// For the commands that run another program.
#[cfg(gpu)]
impl<F: Formats> Output<F> {
    /// Whether the result goes to stderr, as it does by default.
    pub fn goes_to_stderr(&self) -> bool {
        self.result_path().is_none_or(|path| path.is_stderr())
    }

    /// Returns false if a program may be parsing the result from stderr.
    pub fn can_print_notices(&self) -> bool {
        self.format() == Format::Text || !self.goes_to_stderr()
    }

    /// Like [`check`](Self::check), for a command that runs another.
    pub fn check_against(
        &self,
        command: &[std::ffi::OsString],
        saved: Option<OutputPath<'_>>,
    ) -> anyhow::Result<()> {
        // Looking up every argument would delay a command that has no output.
        if self.file().is_none() && saved.is_none() {
            return Ok(());
        }
        self.check(&Inputs::of_command(command), saved)
    }
}

/// Renders a result as text, or as an HTML page with this title.
pub fn render_as(result: &impl Render, format: Format, title: &str) -> String {
    if format == Format::Html {
        to_html(title, &result.document())
    } else {
        to_text(&result.document())
    }
}

/// Returns false if the reader has gone.
pub fn write_to(mut stream: impl Write, content: &str) -> anyhow::Result<bool> {
    match stream.write_all(content.as_bytes()).and_then(|()| stream.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write the result"),
    }
}

/// Prints a message on stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
pub fn notice(message: impl Display) {
    let _ = writeln!(io::stderr(), "busway: {}", printable(&message.to_string()));
}
