//! One process's part of the recording.
//!
//! Each chunk is one appending write, so processes need no lock. The file is opened anew each time,
//! since a program may close any descriptor and get its number back for a file of its own.

use std::{
    fs::{File, OpenOptions},
    io::{self, Seek, Write},
    os::unix::fs::FileExt,
};

use busway_data::recording::{self, Chunk, Record};
use rustix::process::{Resource, getrlimit};

use crate::settings::{Settings, unique};

pub struct Part {
    settings: Settings,
    process: u64,
    /// Where the count of dropped records is.
    count_at: u64,
    dropped: u64,
    dropped_on_disk: u64,
}

impl Part {
    pub fn begin(settings: &Settings, first: Record) -> io::Result<Self> {
        let mut part = Self {
            settings: settings.clone(),
            process: unique(),
            count_at: 0,
            dropped: 0,
            dropped_on_disk: 0,
        };
        let count = part.count();
        let end = part.append(&[&Chunk::of([first]).framed(part.process)[..], &count].concat())?;
        part.count_at = end - count.len() as u64;
        Ok(part)
    }

    /// Gives false if any chunk was lost. `dropped` counts records that never reached one.
    pub fn write(&mut self, chunks: &[Chunk], dropped: u64) -> bool {
        let is_lost = |chunk: &&Chunk| self.append(&chunk.framed(self.process)).is_err();
        let lost: u64 = chunks.iter().filter(is_lost).map(Chunk::count).sum();
        self.dropped += dropped + lost;
        let rewrite = |file: File| file.write_all_at(&self.count(), self.count_at);
        if self.dropped != self.dropped_on_disk
            && self.open(File::options().write(true)).and_then(rewrite).is_ok()
        {
            self.dropped_on_disk = self.dropped;
        }
        lost == 0
    }

    fn count(&self) -> Vec<u8> {
        Chunk::of([Record::Dropped(self.dropped.to_le_bytes())]).framed(self.process)
    }

    /// Gives where the bytes end.
    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        let mut file = self.open(File::options().append(true))?;
        // Past `ulimit -f`, a write would kill the program.
        let end = file.metadata()?.len() + bytes.len() as u64;
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        // A second write could land after another process's.
        match file.write(bytes)? == bytes.len() {
            true => file.stream_position(),
            false => Err(io::ErrorKind::StorageFull.into()),
        }
    }

    fn open(&self, options: &mut OpenOptions) -> io::Result<File> {
        let file = options.read(true).open(&self.settings.file)?;
        let expected = recording::header(self.settings.token);
        let mut found = vec![0; expected.len()];
        match file.read_exact_at(&mut found, 0).is_ok() && found == expected {
            true => Ok(file),
            false => Err(io::Error::other("another file has taken its place")),
        }
    }
}
