//! `busway compare`.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, bail};
use busway_analysis::{
    compare::compare,
    fleet::{Member, Unreadable, survey},
};
use clap::Args;

use crate::{
    output::{Format, Formats, Output, drawn},
    source,
};

const TITLE: &str = "busway compare";

/// Explain the difference between two machines, or find the odd ones among many
#[derive(Args)]
pub struct Compare {
    /// Machines saved with --save, dumps that --machine reads, or folders of them
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: Output<Self>,
}

impl Formats for Compare {
    const ALL: &[Format] = &[Format::Text, Format::Json, Format::Html];
}

impl Compare {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let files = self
            .paths
            .iter()
            .map(|path| files_in(path).with_context(|| format!("cannot read {path:?}")));
        let files = files.collect::<anyhow::Result<Vec<_>>>()?.concat();
        self.output.check(&files)?;
        let name = |file: &PathBuf| file.display().to_string();
        match &files[..] {
            [] | [_] => bail!("there is nothing to compare with. Give two machines or more"),
            [first, second] if self.paths.len() == 2 => {
                let read = |file: &PathBuf| {
                    source::read(file).with_context(|| format!("cannot read {file:?}"))
                };
                let result =
                    compare([(&name(first), &read(first)?), (&name(second), &read(second)?)]);
                self.output.write(&result, |format| drawn(&result, format, TITLE), io::stdout())?;
            }
            files => {
                // One node's failure to save must not hide the rest.
                let (mut members, mut unreadable) = (Vec::new(), Vec::new());
                for file in files {
                    match source::read(file) {
                        Ok(machine) => members.push(Member::new(name(file), &machine)),
                        Err(error) => unreadable
                            .push(Unreadable { file: name(file), reason: error.to_string() }),
                    }
                }
                if let ([], [Unreadable { file, reason }, ..]) = (&members[..], &unreadable[..]) {
                    bail!("none of the files is a machine. The first, {file:?}: {reason}");
                }
                let result = survey(&members, unreadable);
                self.output.write(&result, |format| drawn(&result, format, TITLE), io::stdout())?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The path itself, or a folder's visible files.
fn files_in(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.is_file()
            && file.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    });
    files.sort();
    Ok(files)
}
