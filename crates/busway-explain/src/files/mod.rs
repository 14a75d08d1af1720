//! The rule for every path that a user gives busway to write.
//!
//! An output never replaces an input or another output. It replaces what would be costly to make
//! again only with `--force`. A stream is written to, and a file is replaced once the new one is whole.

mod command_line;
mod contents;
mod destination;
mod identity;
mod inputs;
mod replace;

use std::{
    fs::File,
    io::{self, Cursor},
    path::Path,
};

use anyhow::{Context, bail, ensure};

pub(crate) use contents::Contents;
pub(crate) use destination::Destination;
use identity::Identity;
pub(crate) use identity::folder_of;
pub use inputs::Inputs;

/// What an output holds, which decides its flag and what it may replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Product {
    Result,
    Machine,
    Recording,
}

/// A path that the user gave for an output. `-` is stdout.
#[derive(Clone, Copy)]
pub struct OutputPath<'a> {
    pub path: &'a Path,
    pub product: Product,
    pub force: bool,
}

/// Fails if any output breaks the rule or cannot be written. It changes no file, so call it before
/// the work starts.
pub fn check(outputs: &[OutputPath<'_>], inputs: &Inputs) -> anyhow::Result<()> {
    let mut taken: Vec<(&str, Identity)> = Vec::new();
    for output in outputs {
        let (path, flag, destination) = (output.path, output.flag(), output.destination()?);
        if let Some(input) = inputs.harmed_by(path, &destination) {
            bail!("{flag} would overwrite {input}. Give it another file");
        }
        if let Destination::File(file) = &destination {
            let identity = Identity::of(file).with_context(|| cannot_write(path))?;
            if let Some((other, _)) = taken.iter().find(|other| other.1 == identity) {
                bail!(
                    "{flag} would overwrite {path:?}, which {other} writes. Give each its own file"
                );
            }
            taken.push((flag, identity));
        }
        output.check_replaceable(&destination)?;
        destination.check_writable().with_context(|| cannot_write(path))?;
    }
    Ok(())
}

impl OutputPath<'_> {
    /// Gives the file for any further writes, or `None` if a pipe's reader has gone.
    pub fn write(&self, content: &str) -> anyhow::Result<Option<File>> {
        let destination = self.destination()?;
        // The work, or a child, may have put something there since the check.
        self.check_replaceable(&destination)?;
        match destination.write(Cursor::new(content)) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(None),
            written => written.map(Some).with_context(|| cannot_write(self.path)),
        }
    }

    pub fn is_stream(&self) -> bool {
        !matches!(self.destination(), Ok(Destination::File(_)))
    }

    pub fn is_stderr(&self) -> bool {
        self.destination().is_ok_and(|destination| destination.is_stderr())
    }

    pub(crate) fn destination(&self) -> anyhow::Result<Destination> {
        let (path, flag) = (self.path, self.flag());
        let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/")
            || (path != Path::new(STANDARD_STREAM) && path.is_dir());
        ensure!(!is_folder, "{path:?} is a folder. Give {flag} the name of a file");
        Destination::of(path).with_context(|| cannot_write(path))
    }

    fn check_replaceable(&self, destination: &Destination) -> anyhow::Result<()> {
        let Destination::File(file) = destination else { return Ok(()) };
        let (path, flag) = (self.path, self.flag());
        let state = match (self.product, Contents::of(file)) {
            (_, Contents::Absent) | (Product::Machine, Contents::SavedMachine) => return Ok(()),
            _ if self.force => return Ok(()),
            (_, Contents::Recording) => "holds a recording",
            (_, Contents::Trace) => "holds a trace",
            (_, Contents::SavedMachine) => "holds a saved machine",
            (_, Contents::Dump) => "holds a machine's dump",
            (_, Contents::Binary) => "holds weights or other binary data",
            (_, Contents::Unreadable) => "exists, and busway cannot read what it holds",
            (Product::Recording, _) => "exists",
            (_, Contents::Empty | Contents::Result | Contents::Text | Contents::Source) => {
                return Ok(());
            }
        };
        bail!("{path:?} {state}. Give {flag} another name, or add --force")
    }

    fn flag(&self) -> &'static str {
        if self.product == Product::Result { "-o" } else { "--save" }
    }
}

/// The name of stdin as an input, and of stdout as an output.
pub const STANDARD_STREAM: &str = "-";

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {path:?}. Name a file in a writable folder")
}
