//! The settings that the command passes to the recorder, in environment variables.

use std::{env, ffi::OsString, path::PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::clock::now;

const FILE_VARIABLE: &str = "BUSWAY_RECORD_FILE";
const OPTIONS_VARIABLE: &str = "BUSWAY_RECORD";

#[derive(Debug, Clone)]
pub struct Settings {
    /// The absolute path of the recording, whose header is already written. If the window repeats,
    /// this is a folder with a file for each.
    pub file: PathBuf,
    /// A random number in the file's header. It keeps a process that outlives its recording from
    /// appending to a later one.
    pub token: u64,
    /// The window to record, on the clock of [`now`].
    pub from: i64,
    pub until: i64,
    /// The nanoseconds from the start of one window to that of the next, or zero for a single one.
    pub every: i64,
    pub extras: Extras,
}

/// The optional data.
#[derive(Debug, Clone, Copy)]
pub struct Extras {
    pub stacks: bool,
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
    /// The settings for one of the repeated windows, which are numbered from zero.
    pub fn window(&self, number: i64) -> Self {
        let later = |time: i64| time.saturating_add(number.saturating_mul(self.every));
        Self {
            file: self.file.join(format!("{number}.busway")),
            token: self.token.wrapping_add_signed(number),
            from: later(self.from),
            until: later(self.until),
            every: 0,
            extras: self.extras,
        }
    }

    /// The window that is open now, or else the next to open.
    pub(crate) fn next_window(&self) -> Option<Self> {
        let since_first_end = now().saturating_sub(self.until);
        match self.every {
            0 => (since_first_end < 0).then(|| self.clone()),
            every => Some(self.window((since_first_end.div_euclid(every) + 1).max(0))),
        }
    }

    pub fn variables(&self) -> [(&'static str, OsString); 2] {
        let Self { token, from, until, every, .. } = self;
        let Extras { stacks, contents, counters } = self.extras;
        let options = format!("{token} {from} {until} {every} {stacks} {contents} {counters}");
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
            every: options.next()?.parse().ok()?,
            extras: Extras {
                stacks: options.next()?.parse().ok()?,
                contents: options.next()?.parse().ok()?,
                counters: options.next()?.parse().ok()?,
            },
        })
    }
}
