//! Puts a finished draft in a checkpoint's place, so that one rename turns the old into the new.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use busway_tensors::{
    checkpoint::{self, Checkpoint},
    shards::{self, INDEX, SINGLE},
};
use rustix::fs::{Access, access};

use super::{
    FolderLock,
    draft::{Draft, unique_number},
};
use crate::{Error, Result};

/// An absolute path, with no symbolic link at its end.
pub enum Destination {
    File(PathBuf),
    /// It gets `model.safetensors`, or shards and their index. Its other files stay.
    Folder(PathBuf),
}

impl Destination {
    pub(super) fn failed(&self) -> impl Fn(io::Error) -> Error + use<> {
        let (Self::File(path) | Self::Folder(path)) = self;
        let path = path.clone();
        move |source| Error::Write { path: path.clone(), source }
    }

    pub(super) fn new_draft(&self) -> Result<Draft> {
        let prepare = || {
            // A new folder must not appear before its checkpoint, so its draft is made beside it.
            let place = match self {
                Self::Folder(path) if path.exists() => &path.join(SINGLE),
                Self::File(path) | Self::Folder(path) => path,
            };
            let old = match self {
                Self::Folder(path) => &main_file(path),
                Self::File(path) => path,
            };
            match fs::metadata(old) {
                Ok(found) if found.is_file() => access(old, Access::WRITE_OK)?,
                Ok(found) if found.is_dir() && matches!(self, Self::Folder(it) if it == old) => {}
                Ok(_) => return Err(io::Error::other("it is not a plain file. Name one")),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    fs::create_dir_all(parent(place))?;
                }
                Err(error) => return Err(error),
            }
            Draft::new(parent(place), place.file_name())
        };
        prepare().map_err(self.failed())
    }

    pub(super) fn commit(&self, draft: &Draft, count: usize, index: EncodeIndex<'_>) -> Result<()> {
        let committed = match self {
            Self::File(path) => put_file(&draft.shard(0), path),
            Self::Folder(path) if path.exists() => fill_folder(draft, path, count, index).map(drop),
            Self::Folder(path) => make_folder(draft, path, count, index),
        };
        committed.map_err(self.failed())
    }
}

/// Calls `write` with a path in a draft, and renames the file that it makes to the absolute `path`.
/// A symbolic link there is replaced, and not followed.
pub fn replace_file(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let destination = Destination::File(path.into());
    let failed = destination.failed();
    let draft = if path.is_symlink() {
        Draft::new(parent(path), path.file_name()).map_err(&failed)?
    } else {
        destination.new_draft()?
    };
    draft.remove_abandoned_neighbours();
    let new = draft.file();
    write(&new)?;
    File::open(&new).and_then(|file| file.sync_all()).map_err(&failed)?;
    put_file(&new, path).map_err(failed)
}

fn put_file(new: &Path, path: &Path) -> io::Result<()> {
    keep_owner_and_mode(fs::metadata(path).ok().filter(Metadata::is_file).as_ref(), new);
    if path.is_symlink() {
        // The mode came from the link's target. If it stayed read-only, the next save would be refused.
        let _ = fs::set_permissions(new, Permissions::from_mode(fs::metadata(new)?.mode() | 0o200));
    }
    fs::rename(new, path).and_then(|()| sync_with_parents(parent(path)))
}

/// Gives the text of an index for shards of these names.
type EncodeIndex<'a> = &'a dyn Fn(&[String]) -> io::Result<String>;

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn make_folder(draft: &Draft, path: &Path, count: usize, index: EncodeIndex<'_>) -> io::Result<()> {
    let folder = draft.folder();
    fs::create_dir(&folder)?;
    let names = fill_folder(draft, &folder, count, index)?;
    if let Err(error) = fs::rename(&folder, path) {
        // The program, or another rank, has made the folder in the meantime.
        path.is_dir().then_some(()).ok_or(error)?;
        for (number, name) in names.iter().enumerate() {
            fs::rename(folder.join(name), draft.shard(number))?;
        }
        fill_folder(draft, path, count, index)?;
    }
    sync_with_parents(parent(path))
}

/// Returns the names that the shards got.
///
/// A reader cannot choose between `model.safetensors` and an index whose shards exist. To avoid
/// having both, the file is renamed from or to the only shard of a temporary index.
fn fill_folder(
    draft: &Draft,
    folder: &Path,
    count: usize,
    index: EncodeIndex<'_>,
) -> io::Result<Vec<String>> {
    // Another process that saves here must not take the new shards for leftovers.
    let _lock = FolderLock::new(folder);
    let (mut old, single) = (shards_in(folder)?, folder.join(SINGLE));
    let [has_index, has_single] = [INDEX, SINGLE].map(|name| folder.join(name).exists());
    let replaced = fs::metadata(main_file(folder)).ok();
    let replaced = replaced.as_ref();
    let tag = (has_index || has_single || !old.is_empty()).then(unique_number);
    let names: Vec<_> = (0..count).map(|number| shards::name(number, count, tag)).collect();
    if count == 1 && (has_single || !has_index) {
        keep_owner_and_mode(replaced, &draft.shard(0));
        fs::rename(draft.shard(0), &single)?;
    } else {
        let mut move_in = || {
            move_shards(draft, folder, &names, replaced)?;
            write_index(&draft.index(), &index(&names)?, replaced)?;
            old.extend(make_single_a_shard(draft, folder, replaced)?);
            fs::rename(draft.index(), folder.join(INDEX))
        };
        move_in().inspect_err(|_| {
            names.iter().for_each(|name| _ = fs::remove_file(folder.join(name)))
        })?;
        if count == 1 {
            sync(folder)?;
            fs::rename(folder.join(&names[0]), &single)?;
        }
    }
    let (names, outdated) = if count == 1 { (vec![SINGLE.into()], INDEX) } else { (names, SINGLE) };
    sync_with_parents(folder)?;
    match fs::remove_file(folder.join(outdated)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        removed => removed.and_then(|()| sync(folder))?,
    }
    old.iter().for_each(|shard| _ = fs::remove_file(shard));
    Ok(names)
}

/// Gives a checkpoint in one file an index and a shard's name, and returns its new path.
fn make_single_a_shard(
    draft: &Draft,
    folder: &Path,
    replaced: Option<&Metadata>,
) -> io::Result<Option<PathBuf>> {
    let single = folder.join(SINGLE);
    if main_file(folder) != single {
        return Ok(None);
    }
    let Ok(old) = Checkpoint::open(&single) else { return Ok(None) };
    let name = shards::name(0, 1, Some(unique_number()));
    let tensors = old.tensors().map(|tensor| (tensor.name, tensor.layout, &*name));
    let index = shards::encode_index(tensors, old.structure()).map_err(io::Error::other)?;
    write_index(&draft.old_index(), &index, replaced)?;
    fs::rename(draft.old_index(), folder.join(INDEX))?;
    sync(folder)?;
    fs::rename(single, folder.join(&name))?;
    sync(folder).map(|()| Some(folder.join(name)))
}

fn shards_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = folder.read_dir()?.collect::<io::Result<Vec<_>>>()?.into_iter();
    let shards = entries.filter(|entry| entry.file_name().to_str().is_some_and(shards::is_shard));
    Ok(shards.map(|entry| entry.path()).collect())
}

/// An index may list the shards only once their names are on disk.
fn move_shards(
    draft: &Draft,
    folder: &Path,
    names: &[String],
    replaced: Option<&Metadata>,
) -> io::Result<()> {
    for (number, name) in names.iter().enumerate() {
        keep_owner_and_mode(replaced, &draft.shard(number));
        fs::rename(draft.shard(number), folder.join(name))?;
    }
    sync(folder)
}

fn write_index(path: &Path, text: &str, replaced: Option<&Metadata>) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    keep_owner_and_mode(replaced, path);
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

/// The file that makes this file or folder a checkpoint.
fn main_file(path: &Path) -> PathBuf {
    if path.is_dir() { checkpoint::main_file(path) } else { path.to_owned() }
}

/// Gives a new file the group and the permissions of the checkpoint that it replaces.
fn keep_owner_and_mode(replaced: Option<&Metadata>, new: &Path) {
    if let Some(old) = replaced {
        // Only root may keep the owner too.
        let _ = chown(new, Some(old.uid()), Some(old.gid()))
            .or_else(|_| chown(new, None, Some(old.gid())));
        let _ = fs::set_permissions(new, old.permissions());
    }
}

/// Some file systems cannot sync a folder, and a folder may be writable without being readable.
fn sync(folder: &Path) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        synced => synced,
    }
}

/// The folder may be new, and so may any above it.
fn sync_with_parents(folder: &Path) -> io::Result<()> {
    sync(folder)?;
    folder.ancestors().skip(1).for_each(|parent| _ = sync(parent));
    Ok(())
}
