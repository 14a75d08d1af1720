//! Reads a recording once its program has ended, to find what it still needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
    path::Path,
};

use busway_data::recording::{self, Chunk, Id, Location, ReadError, Record};
use foldhash::{HashMap, HashSet};

use super::symbols::SiteResolver;

/// What a recording still needs once its program has ended.
#[derive(Default)]
pub struct RecordingScan {
    /// Chunks to append, which name its native stacks.
    pub names: Vec<u8>,
    /// The PCI addresses of the GPUs that it used.
    pub gpus: BTreeSet<String>,
    /// How many processes started CUDA.
    pub processes: usize,
    /// How many of them wrote all that they had.
    pub finished: usize,
    /// Whether any process recorded work, or lost some.
    pub has_work: bool,
    /// Whether any of that work ran on a GPU, and was not only a call.
    pub has_gpu_work: bool,
    /// Whether any process said why it could not record.
    pub has_failures: bool,
}

pub fn scan(recording: impl Read, working_folder: &Path) -> Result<RecordingScan, ReadError> {
    let mut scan = RecordingScan::default();
    let (mut files, mut chunks) = (HashMap::default(), BTreeMap::<u64, Chunk>::new());
    let (mut resolver, mut sampled) = (SiteResolver::new(working_folder), HashSet::default());
    let mut names = Vec::new();
    let mut define = |process, record: Record| {
        let chunk = chunks.entry(process).or_default();
        chunk.define(&record);
        if chunk.is_full() {
            names.extend(std::mem::take(chunk).framed(process));
        }
    };
    recording::read(recording, |process, _, record| match record {
        Record::Process { .. } => scan.processes += 1,
        Record::End => scan.finished += 1,
        Record::Gpu { address, .. } => drop(scan.gpus.insert(address)),
        Record::Warning(_) => scan.has_failures = true,
        Record::Dropped(count) => scan.has_work |= count != [0; 8],
        Record::Kernel { .. }
        | Record::Memset { .. }
        | Record::Copy { .. }
        | Record::Migration { .. }
        | Record::Counted(_) => (scan.has_work, scan.has_gpu_work) = (true, true),
        Record::Call(_) => scan.has_work = true,
        Record::Name { id, text } if text.starts_with('/') => {
            drop(files.insert((process, id), text))
        }
        Record::Stack { id, frames } => {
            let file =
                |&(file, offset): &(Id, u64)| Some((files.get(&(process, file))?.as_str(), offset));
            if let Some(text) = resolver.site(frames.iter().filter_map(file)) {
                define(process, Record::Name { id, text });
            }
        }
        Record::Frame { location: Location::Address { file, offset }, .. } => {
            if let Some(path) = files.get(&(process, file))
                && sampled.insert((process, file, offset))
            {
                let functions = resolver.functions(path, offset);
                define(process, Record::Functions { file, offset, functions });
            }
        }
        _ => {}
    })?;
    names.extend(chunks.iter().flat_map(|(&process, chunk)| chunk.framed(process)));
    Ok(RecordingScan { names, ..scan })
}
