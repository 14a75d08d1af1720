//! Finds the members of a zip archive, in which `torch.save` stores a pickle and each storage.

use std::{ops::Range, panic, thread};

use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, ZipArchive, ZipArchiveEntryWayfinder};

use crate::{
    Result,
    checkpoint::{corrupt, unreadable},
    file_tensor::OpenFile,
};

/// Each member's own header must be read. In a cold file, thousands of those in turn would take seconds.
const THREADS: usize = 16;
const MIN_PER_THREAD: usize = 32;

#[derive(Debug)]
pub struct Member {
    /// Without the folder that holds all of them.
    pub name: String,
    /// Its place in the file.
    pub bytes: Range<u64>,
    pub crc32: u32,
}

pub fn members(OpenFile { path, file, len }: &OpenFile) -> Result<Vec<Member>> {
    let damaged = |error: rawzip::Error| {
        corrupt(path, format!("it is cut short or damaged ({error}). Fetch it again"))
    };
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let file = file.try_clone().map_err(unreadable(path))?;
    let archive = ZipArchive::from_file(file, &mut buffer).map_err(damaged)?;
    let (mut entries, mut listed) = (archive.entries(&mut buffer), Vec::new());
    while let Some(entry) = entries.next_entry().map_err(damaged)? {
        let name = String::from_utf8_lossy(entry.file_path().as_bytes());
        let name = name.split_once('/').map_or(&*name, |parts| parts.1).to_owned();
        if name.starts_with("code/__torch__") {
            let reason = "it is a TorchScript module, and busway runs no code from a file";
            return Err(corrupt(path, format!("{reason}. If you trust it, use torch.jit.load")));
        }
        if entry.compression_method() != CompressionMethod::STORE {
            let reason = "it is a compressed archive, which torch.save does not write";
            return Err(corrupt(path, format!("{reason}. Unpack it, or use torch.load")));
        }
        listed.push((name, entry.wayfinder(), entry.crc32()));
    }
    let locate = |(name, place, crc32): &(String, ZipArchiveEntryWayfinder, u32)| {
        let (start, end) = archive.get_entry(*place).map_err(damaged)?.compressed_data_range();
        if end > *len || start > end {
            return Err(corrupt(path, format!("it ends inside {name:?}. Fetch it again")));
        }
        Ok(Member { name: name.clone(), bytes: start..end, crc32: *crc32 })
    };
    thread::scope(|scope| {
        let start = |part| {
            let locate_all = move || <[_]>::iter(part).map(locate).collect::<Result<Vec<_>>>();
            thread::Builder::new().spawn_scoped(scope, locate_all).map_err(unreadable(path))
        };
        let parts = listed.chunks(listed.len().div_ceil(THREADS).max(MIN_PER_THREAD));
        let mut members = Vec::new();
        for thread in parts.map(start).collect::<Vec<_>>() {
            members.extend(thread?.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
        }
        Ok(members)
    })
}
