//! What the command tells the recorder, through the environment.

use std::{env, ffi::OsString, path::PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::clock::now;

const FILE: &str = "BUSWAY_RECORD_FILE";
const NUMBERS: &str = "BUSWAY_RECORD";

#[derive(Debug, Clone)]
pub struct Settings {
    /// Absolute, with its header written.
    pub file: PathBuf,
    /// What the file starts with, so that a process that outlives its recording adds nothing to the next.
    pub token: u64,
    /// When to record, on the clock of [`now`].
    pub from: i64,
    pub until: i64,
    pub extras: Extras,
}

/// What is recorded only on request, since it slows the program.
#[derive(Debug, Clone, Copy, Default)]
pub struct Extras {
    pub contents: bool,
    pub counters: bool,
}

/// A number that no other file or process has.
pub fn unique() -> u64 {
    let mut random = [0; 8];
    let _ = getrandom(&mut random, GetRandomFlags::NONBLOCK);
    u64::from_le_bytes(random) ^ now() as u64
}

impl Settings {
    pub fn variables(&self) -> [(&'static str, OsString); 2] {
        let Self { token, from, until, extras: Extras { contents, counters }, .. } = self;
        let numbers = format!("{token} {from} {until} {contents} {counters}");
        [(FILE, self.file.clone().into()), (NUMBERS, numbers.into())]
    }

    pub(crate) fn from_environment() -> Option<Self> {
        let numbers = env::var(NUMBERS).ok()?;
        let mut numbers = numbers.split(' ');
        Some(Self {
            file: env::var_os(FILE)?.into(),
            token: numbers.next()?.parse().ok()?,
            from: numbers.next()?.parse().ok()?,
            until: numbers.next()?.parse().ok()?,
            extras: Extras {
                contents: numbers.next()?.parse().ok()?,
                counters: numbers.next()?.parse().ok()?,
            },
        })
    }
}
