//! Finds the tensors in safetensors files, reading only their headers.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    io,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use crate::{
    Error, Layout, Result,
    file_tensor::{FileTensor, OpenFile},
    safetensors::{Header, Index, ReadError, SHARDS_KEY, STRUCTURE_KEY, TensorInfo},
    shards,
};

const INDEX: &str = ".safetensors.index.json";

/// A model's weights in one safetensors file or several.
#[derive(Debug)]
pub struct Checkpoint {
    shards: Vec<Shard>,
    structure: Option<String>,
}

#[derive(Debug)]
struct Shard {
    file: Arc<OpenFile>,
    tensors: Vec<(TensorInfo, Layout)>,
    structure: Option<String>,
    needs_index: bool,
}

/// One tensor of a [`Checkpoint`], and where its bytes are.
#[derive(Debug, Clone, Copy)]
pub struct StoredTensor<'a> {
    pub name: &'a str,
    pub layout: &'a Layout,
    pub file: &'a File,
    pub path: &'a Path,
    pub offset: u64,
}

impl Checkpoint {
    /// Takes a safetensors file, an index of shards, or a folder that holds either.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut files = if path.is_dir() { files_in(path)? } else { vec![path.to_owned()] };
        let (mut listed, mut structure) = (BTreeMap::new(), None);
        if let [index] = &files[..]
            && index.extension().is_some_and(|kind| kind == "json")
        {
            (listed, structure) = read_index(index)?;
            files = listed.values().collect::<BTreeSet<_>>().into_iter().cloned().collect();
        }
        let mut shards = files.into_iter().map(Shard::open).collect::<Result<Vec<_>>>()?;
        if listed.is_empty() && path.is_dir() && shards.iter().any(|shard| shard.needs_index) {
            return Err(corrupt(path, "its shards have no index, so their save did not finish"));
        }
        if let [only] = &mut shards[..] {
            structure = structure.or(only.structure.take());
        }
        let checkpoint = Self { shards, structure };

        let mut found_in = HashMap::new();
        for StoredTensor { name, path: file, .. } in checkpoint.tensors() {
            if let Some(other) = found_in.insert(name, file) {
                let reason = format!("{name:?} is in both {other:?} and {file:?}");
                return Err(corrupt(path, format!("{reason}. Name one file, or an index")));
            }
        }
        if let Some((name, file)) = listed.iter().find(|entry| !found_in.contains_key(&**entry.0)) {
            return Err(corrupt(
                file,
                format!("it lacks {name:?}, which its index lists. Fetch both again"),
            ));
        }
        Ok(checkpoint)
    }

    /// In the order in which they are stored.
    pub fn tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> + Clone {
        self.shards.iter().flat_map(|shard| {
            shard.tensors.iter().map(move |(info, layout)| StoredTensor {
                name: &info.name,
                layout,
                file: &shard.file.file,
                path: &shard.file.path,
                offset: info.offset,
            })
        })
    }

    /// As [`tensors`](Self::tensors), each with its name and a share in its open file.
    pub fn into_tensors(self) -> impl Iterator<Item = (String, FileTensor)> {
        self.shards.into_iter().flat_map(|Shard { file, tensors, .. }| {
            tensors.into_iter().map(move |(info, layout)| {
                (info.name, FileTensor { file: file.clone(), offset: info.offset, layout })
            })
        })
    }

    /// The nesting of the state, as JSON, if Python's `busway.save` wrote it.
    pub fn structure(&self) -> Option<&str> {
        self.structure.as_deref()
    }
}

pub(crate) fn corrupt(path: &Path, reason: impl Into<String>) -> Error {
    Error::Corrupt { path: path.into(), reason: reason.into() }
}

pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::Io { path: path.into(), source }
}

/// Opening a pipe could wait for ever.
pub(crate) fn open_plain(path: &Path) -> Result<(File, u64)> {
    let found = fs::metadata(path).map_err(unreadable(path))?;
    if !found.is_file() {
        return Err(corrupt(path, "it is not a plain file. Save it to one first"));
    }
    // A save may have replaced the file in the meantime, so the length is the open one's.
    let file = File::open(path).map_err(unreadable(path))?;
    let len = file.metadata().map_err(unreadable(path))?.len();
    Ok((file, len))
}

/// The folder's index, or else its safetensors files.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    if let Some(only) = only_file(folder)? {
        return Ok(vec![only]);
    }
    let names = folder.read_dir().and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect());
    let names: BTreeSet<_> = names.map_err(unreadable(folder))?;
    let ending_in = |end: &str| -> Vec<_> {
        // macOS leaves a `._` file beside each file that it copies.
        let fits = |name: &[u8]| name.ends_with(end.as_bytes()) && !name.starts_with(b".");
        names
            .iter()
            .filter(|name| fits(name.as_encoded_bytes()))
            // Until an index lists them, these are what an interrupted save left.
            .filter(|name| !name.to_str().is_some_and(shards::is_replacement))
            .map(|name| folder.join(name))
            .collect()
    };
    match (ending_in(INDEX), ending_in(".safetensors")) {
        (indexes, _) if indexes.len() > 1 => {
            Err(corrupt(folder, format!("it has several indexes. Name one of {indexes:?}")))
        }
        (index, _) if index.len() == 1 => Ok(index),
        (_, files) if files.is_empty() => Err(corrupt(folder, "it holds no .safetensors file")),
        (_, files) => match files.iter().find_map(|file| missing_shard(file)) {
            Some(shard) => Err(corrupt(folder, format!("it lacks {shard:?}. Fetch the rest"))),
            None => Ok(files),
        },
    }
}

/// The file that makes this folder a checkpoint: its index, or else its one file.
pub fn main_file(folder: &Path) -> PathBuf {
    let (index, single) = (folder.join(shards::INDEX), folder.join(shards::SINGLE));
    // transformers removes the shards that one file replaces, and leaves their index.
    let is_left_over =
        || read_index(&index).is_ok_and(|(listed, _)| !listed.values().any(|file| file.exists()));
    if !index.exists() || single.exists() && is_left_over() { single } else { index }
}

/// The main file, if `busway.save` wrote it or a leftover index is beside it. The folder's other
/// files are then not part of the state.
fn only_file(folder: &Path) -> Result<Option<PathBuf>> {
    let (main, single) = (main_file(folder), folder.join(shards::SINGLE));
    if main == single {
        let header = || Header::read(open_plain(&single).ok()?.0).ok();
        let is_saved = || header().is_some_and(|it| it.metadata.contains_key(STRUCTURE_KEY));
        return Ok((folder.join(shards::INDEX).exists() || is_saved()).then_some(main));
    }
    let Ok((listed, structure)) = read_index(&main) else { return Ok(None) };
    if single.exists() && !listed.values().any(|file| *file == single) {
        let (index, single) = (shards::INDEX, shards::SINGLE);
        let reason = format!("it has two checkpoints. Name {single:?} or {index:?} in it");
        return Err(corrupt(folder, reason));
    }
    Ok(structure.map(|_| main))
}

/// A neighbour of `model-00002-of-00003.safetensors` that is not there.
fn missing_shard(file: &Path) -> Option<PathBuf> {
    let (start, total) = file.file_stem()?.to_str()?.rsplit_once("-of-")?;
    let (name, digits) = start.rsplit_once('-')?;
    let (number, width) = (digits.parse::<u32>().ok()?, digits.len());
    // Some count from zero, and then end one early.
    let shard =
        |number| file.with_file_name(format!("{name}-{number:0width$}-of-{total}.safetensors"));
    let last = total.parse::<u32>().ok()?.checked_sub(shard(0).exists().into())?;
    let neighbours = [number.saturating_sub(1), number.saturating_add(1)].into_iter();
    neighbours.filter(|number| (1..=last).contains(number)).map(shard).find(|shard| !shard.exists())
}

/// Each tensor's file, and the state's structure.
fn read_index(path: &Path) -> Result<(BTreeMap<String, PathBuf>, Option<String>)> {
    let locate = |(tensor, shard): (String, String)| {
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        match Path::new(&shard).components().all(is_inside) {
            true => Ok((tensor, path.with_file_name(shard))),
            false => Err(corrupt(path, format!("it names {shard:?}, which is outside its folder"))),
        }
    };
    let index = Index::read(open_plain(path)?.0).map_err(in_file(path))?;
    let structure = index.metadata[STRUCTURE_KEY].as_str().map(str::to_owned);
    Ok((index.weight_map.into_iter().map(locate).collect::<Result<_>>()?, structure))
}

fn in_file(path: &Path) -> impl Fn(ReadError) -> Error {
    move |error| match error {
        ReadError::Io(source) => unreadable(path)(source),
        ReadError::Corrupt(reason) => corrupt(path, reason),
    }
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let (file, len) = open_plain(&path)?;
        let Header { tensors, file_len, mut metadata } =
            Header::read(&file).map_err(in_file(&path))?;
        if file_len != len {
            let reason = format!("it has {len} bytes, and should have {file_len}. Fetch it again");
            return Err(corrupt(&path, reason));
        }
        let with_layout = |tensor: TensorInfo| match tensor.layout() {
            Ok(layout) => Ok((tensor, layout)),
            Err(reason) => Err(corrupt(
                &path,
                format!("the tensor {:?} is not supported: {reason}", tensor.name),
            )),
        };
        let tensors = tensors.into_iter().map(with_layout).collect::<Result<_>>()?;
        let file = Arc::new(OpenFile { path, file, len });
        let needs_index = metadata.contains_key(SHARDS_KEY);
        Ok(Self { file, tensors, structure: metadata.remove(STRUCTURE_KEY), needs_index })
    }
}
