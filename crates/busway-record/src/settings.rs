//! The settings that the command passes to the recorder, in environment variables.

use std::{env, ffi::OsString, path::PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::clock::now;

const FILE_VARIABLE: &str = "BUSWAY_RECORD_FILE";
const OPTIONS_VARIABLE: &str = "BUSWAY_RECORD";

#[derive(Debug, Clone)]
pub struct Settings {
    /// The absolute path of the recording, whose header is already written.
    pub file: PathBuf,
    /// A random number in the file's header. It keeps a process that outlives its recording from
    /// appending to a later one.
    pub token: u64,
    /// The window to record, on the clock of [`now`].
    pub from: i64,
    pub until: i64,
    pub extras: Extras,
}

/// The optional data, which is off by default because it slows the program.
#[derive(Debug, Clone, Copy, Default)]
pub struct Extras {
    pub contents: bool,
    pub counters: bool,
}

/// Returns a random ID for a recording or a process.
pub fn unique() -> u64 {
    let mut random = [0; 8];
    let _ = getrandom(&mut random, GetRandomFlags::NONBLOCK);
    u64::from_le_bytes(random) ^ now() as u64
}

impl Settings {
    pub fn variables(&self) -> [(&'static str, OsString); 2] {
        let Self { token, from, until, extras: Extras { contents, counters }, .. } = self;
        let options = format!("{token} {from} {until} {contents} {counters}");
        [(FILE_VARIABLE, self.file.clone().into()), (OPTIONS_VARIABLE, options.into())]
    }

    pub(crate) fn from_environment() -> Option<Self> {
        let options = env::var(OPTIONS_VARIABLE).ok()?;
        let mut options = options.split(' ');
        Some(Self {
            file: env::var_os(FILE_VARIABLE)?.into(),
            token: options.next()?.parse().ok()?,
            from: options.next()?.parse().ok()?,
            until: options.next()?.parse().ok()?,
            extras: Extras {
                contents: options.next()?.parse().ok()?,
                counters: options.next()?.parse().ok()?,
            },
        })
    }
}
