//! Opens the zip archive in which `torch.save` stores a pickle and each storage.

use std::{
    io::Read,
    ops::Range,
    panic,
    thread::{self, Scope},
};

use rawzip::{
    CompressionMethod, FileReader, RECOMMENDED_BUFFER_SIZE, ZipArchive, ZipArchiveEntryWayfinder,
    ZipEntry,
};

use crate::{
    Error, Result,
    checkpoint::{corrupt, unreadable},
    file_tensor::OpenFile,
    pickle,
};

/// Each member's own header must be read. In a cold file, thousands of those in turn would take seconds.
const THREADS: usize = 16;
const MIN_PER_THREAD: usize = 32;

/// Each storage's key, and its place in the file.
pub type Storages = Vec<(String, Range<u64>)>;

/// Returns the pickle, which [`pickle::read`] has checked, and the storages.
pub fn open(file: &OpenFile) -> Result<(Vec<u8>, Storages)> {
    let archive = Archive::list(file)?;
    thread::scope(|scope| {
        let storages = archive.spawn(scope, || archive.storages());
        Ok((archive.pickle()?, storages()?))
    })
}

struct Archive<'a> {
    file: &'a OpenFile,
    zip: ZipArchive<FileReader>,
    members: Vec<Member>,
}

struct Member {
    /// Without the folder that holds all of them.
    name: String,
    place: ZipArchiveEntryWayfinder,
    crc32: u32,
}

fn damaged(file: &OpenFile) -> impl Fn(rawzip::Error) -> Error {
    |error| corrupt(&file.path, format!("it is cut short or damaged ({error}). Fetch it again"))
}

impl<'a> Archive<'a> {
    fn list(file: &'a OpenFile) -> Result<Self> {
        let refuse = |reason, fix| Err(corrupt(&file.path, format!("{reason}. {fix}")));
        let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
        let own = file.file.try_clone().map_err(unreadable(&file.path))?;
        let zip = ZipArchive::from_file(own, &mut buffer).map_err(damaged(file))?;
        let (mut entries, mut members) = (zip.entries(&mut buffer), Vec::new());
        while let Some(entry) = entries.next_entry().map_err(damaged(file))? {
            let name = String::from_utf8_lossy(entry.file_path().as_bytes());
            let name = name.split_once('/').map_or(&*name, |parts| parts.1).to_owned();
            if name.starts_with("code/__torch__") {
                let reason = "it is a TorchScript module, and busway runs no code from a file";
                return refuse(reason, "If you trust it, use torch.jit.load");
            }
            if entry.compression_method() != CompressionMethod::STORE {
                let reason = "it is a compressed archive, which torch.save does not write";
                return refuse(reason, "Unpack it, or use torch.load");
            }
            members.push(Member { name, place: entry.wayfinder(), crc32: entry.crc32() });
        }
        Ok(Self { file, zip, members })
    }

    fn entry(&self, member: &Member) -> Result<ZipEntry<'_, FileReader>> {
        let entry = self.zip.get_entry(member.place).map_err(damaged(self.file))?;
        let (start, end) = entry.compressed_data_range();
        if end > self.file.len || start > end {
            let reason = format!("it ends inside {:?}. Fetch it again", member.name);
            return Err(corrupt(&self.file.path, reason));
        }
        Ok(entry)
    }

    fn pickle(&self) -> Result<Vec<u8>> {
        let path = &self.file.path;
        let named = |name| self.members.iter().rfind(|member| member.name == name);
        let Some(member) = named("data.pkl") else {
            let reason = "it is a zip archive that torch.save did not write. Unpack it first";
            return Err(corrupt(path, reason));
        };
        if let Some(byte_order) = named("byteorder") {
            let (mut reader, mut start) = (self.entry(byte_order)?.reader().take(3), Vec::new());
            reader.read_to_end(&mut start).map_err(unreadable(path))?;
            if start == b"big" {
                return Err(corrupt(path, "it is from a big-endian machine. Use torch.load"));
            }
        }
        let reader = self.entry(member)?.reader();
        let bytes = pickle::read(reader).map_err(|error| error.in_file(path))?;
        // PyTorch can be told to leave the checksums out.
        if member.crc32 != 0 && member.crc32 != rawzip::crc32(&bytes) {
            return Err(corrupt(path, "its pickle is damaged. Fetch it again"));
        }
        Ok(bytes)
    }

    fn storages(&self) -> Result<Storages> {
        let locate = |members: &[Member]| {
            let mut storages = Vec::with_capacity(members.len());
            for member in members {
                let (start, end) = self.entry(member)?.compressed_data_range();
                let key = member.name.strip_prefix("data/");
                storages.extend(key.map(|key| (key.to_owned(), start..end)));
            }
            Ok(storages)
        };
        thread::scope(|scope| {
            let per_thread = self.members.len().div_ceil(THREADS).max(MIN_PER_THREAD);
            let parts = self.members.chunks(per_thread);
            let joins = Vec::from_iter(parts.map(|part| self.spawn(scope, move || locate(part))));
            let mut storages = Vec::with_capacity(self.members.len());
            for join in joins {
                storages.extend(join()?);
            }
            Ok(storages)
        })
    }

    /// Starts `work` on a thread, and returns a function that joins it.
    fn spawn<'scope, T: Send + 'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        work: impl FnOnce() -> Result<T> + Send + 'scope,
    ) -> impl FnOnce() -> Result<T> {
        let thread = thread::Builder::new().spawn_scoped(scope, work);
        let thread = thread.map_err(unreadable(&self.file.path));
        || thread?.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}
