//! `busway env`.

use std::{collections::BTreeMap, io, os::unix::fs::MetadataExt, path::PathBuf, process::ExitCode};

use anyhow::anyhow;
use busway_files::Inputs;
use busway_render::ToJson;
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::{
    output::{Output, notice},
    preload::{ASAN_OPTION, Preload},
};

#[derive(Args)]
pub struct Env {
    /// Where the lines will be pasted
    #[arg(long = "for", value_name = "PLACE", default_value = "shell", ignore_case = true)]
    environment: Environment,
    /// Put the library in this folder, where other users can read it
    #[arg(long, value_name = "DIR")]
    install: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Environment {
    /// sh, bash or zsh: eval "$(busway env)"
    #[value(aliases = ["sh", "bash", "zsh"])]
    Shell,
    /// A Dockerfile
    #[value(alias = "dockerfile")]
    Docker,
    /// A service's drop-in: systemctl edit NAME
    Systemd,
    /// A kernel's kernel.json
    Jupyter,
}

#[derive(Serialize)]
struct Variables {
    library: PathBuf,
    variables: BTreeMap<&'static str, String>,
}

impl Env {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        self.output.check(&Inputs::default(), None)?;
        let preload = match &self.install {
            Some(dir) => Preload::install(dir).map_err(|error| {
                anyhow!("{error:#}. Give --install another folder, or use sudo for a system one")
            })?,
            None => Preload::cached()?,
        };
        self.warn_if_unreadable(&preload);
        let variables = BTreeMap::from([
            ("LD_PRELOAD", preload.entry().display().to_string()),
            ("ASAN_OPTIONS", ASAN_OPTION.to_owned()),
        ]);
        let result = Variables { library: preload.library(), variables };
        self.output.write(&result, |_| self.environment.quote(&result.variables), io::stdout())?;
        Ok(ExitCode::SUCCESS)
    }

    /// The loader skips a library that it cannot read, and the program then runs at its old speed.
    fn warn_if_unreadable(&self, preload: &Preload) {
        let is_closed =
            |dir: &&std::path::Path| dir.metadata().is_ok_and(|found| found.mode() & 0o001 == 0);
        if self.install.is_some() {
            if let Some(closed) = preload.dir().ancestors().find(is_closed) {
                notice(format_args!(
                    "other users cannot enter {closed:?}. For them, install to /opt/busway."
                ));
            }
        } else if preload.is_temporary()
            || matches!(self.environment, Environment::Docker | Environment::Systemd)
        {
            notice(format_args!(
                "{:?} is a private cache, which may be cleared. For a container or a service, add \
                 --install /opt/busway.",
                preload.dir()
            ));
        }
    }
}

impl Environment {
    /// Each environment has its own quoting, and none may expand the `$` that is meant for the
    /// dynamic loader.
    fn quote(self, variables: &BTreeMap<&str, String>) -> String {
        let escaped = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"");
        let line = |(name, value): (&&str, &String)| match self {
            Self::Shell => format!(
                r#"export {name}="${{{name}:+${name}:}}"'{}'"#,
                value.replace('\'', r"'\''")
            ),
            Self::Docker => format!(
                r#"ENV {name}="${{{name}:+${name}:}}{}""#,
                escaped(value).replace('$', r"\$")
            ),
            Self::Systemd => {
                format!(r#"Environment="{name}={}""#, escaped(value).replace('%', "%%"))
            }
            Self::Jupyter => format!(r#"  "{name}": "{}""#, escaped(value).replace('$', "$$")),
        };
        let lines: Vec<_> = variables.iter().map(line).collect();
        match self {
            Self::Shell | Self::Docker => format!("{}\n", lines.join("\n")),
            Self::Systemd => format!("[Service]\n{}\n", lines.join("\n")),
            Self::Jupyter => format!("\"env\": {{\n{}\n}}\n", lines.join(",\n")),
        }
    }
}

impl ToJson for Variables {
    fn to_json(&self) -> impl Serialize {
        self
    }
}
