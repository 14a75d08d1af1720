//! Appends one process's records to the recording file.
//!
//! Each chunk is written by a single appending `write`, so processes need no lock. The file is
//! reopened each time, since the program may close our descriptor and reuse its number.

use std::{
    fs::{File, OpenOptions},
    io::{self, Seek, Write},
    os::unix::fs::FileExt,
};

use busway_data::recording::{self, Chunk, Record};
use rustix::process::{Resource, getrlimit};

use crate::settings::{Settings, unique};

pub struct Writer {
    settings: Settings,
    process: u64,
    /// The file offset of the count of dropped records, which is rewritten in place.
    dropped_offset: u64,
    dropped: u64,
    dropped_on_disk: u64,
}

impl Writer {
    pub fn new(settings: &Settings, first: Record) -> io::Result<Self> {
        let mut writer = Self {
            settings: settings.clone(),
            process: unique(),
            dropped_offset: 0,
            dropped: 0,
            dropped_on_disk: 0,
        };
        let count = writer.dropped_chunk();
        let end =
            writer.append(&[&Chunk::of([first]).framed(writer.process)[..], &count].concat())?;
        writer.dropped_offset = end - count.len() as u64;
        Ok(writer)
    }

    /// Returns false if any chunk could not be written. `dropped` is the number of records that
    /// were lost before they reached a chunk.
    pub fn write(&mut self, chunks: &[Chunk], dropped: u64) -> bool {
        let is_lost = |chunk: &&Chunk| self.append(&chunk.framed(self.process)).is_err();
        let lost: u64 = chunks.iter().filter(is_lost).map(Chunk::count).sum();
        self.dropped += dropped + lost;
        let rewrite = |file: File| file.write_all_at(&self.dropped_chunk(), self.dropped_offset);
        if self.dropped != self.dropped_on_disk
            && self.open(File::options().write(true)).and_then(rewrite).is_ok()
        {
            self.dropped_on_disk = self.dropped;
        }
        lost == 0
    }

    fn dropped_chunk(&self) -> Vec<u8> {
        Chunk::of([Record::Dropped(self.dropped.to_le_bytes())]).framed(self.process)
    }

    /// Returns the file offset at which the bytes end.
    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        let mut file = self.open(File::options().append(true))?;
        // A write past `ulimit -f` would kill the program with SIGXFSZ.
        let end = file.metadata()?.len() + bytes.len() as u64;
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        // A short write is not continued, since another process may append in between.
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
            false => Err(io::Error::other("the recording was replaced by another file")),
        }
    }
}
