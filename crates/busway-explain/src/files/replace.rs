//! Replaces a plain file so that a reader never sees half of it, and a failure leaves the old one.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

use rustix::{fs::FallocateFlags, io::Errno};
use tempfile::{Builder, NamedTempFile};

use super::folder_of;

/// Leaves no file behind, and changes none.
pub fn check_writable(path: &Path) -> io::Result<()> {
    match File::options().write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            tempfile::tempfile_in(folder_of(path)).map(drop)
        }
        opened => opened.map(drop),
    }
}

/// Gives the new file, positioned at its end.
pub fn with_content(path: &Path, mut content: impl Read + Seek) -> io::Result<File> {
    let mut builder = Builder::new();
    // The umask applies, as it does to any new file.
    let draft = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(path));
    let renamed = draft.and_then(|mut draft| {
        copy_access(path, draft.as_file());
        io::copy(&mut content, draft.as_file_mut())?;
        rename(draft, path)
    });
    match renamed {
        Err(error) if forbids_renaming(&error) && path.is_file() => overwrite(path, content),
        renamed => renamed,
    }
}

/// Takes no more room on the disk, and writers that hold the other name still reach the file.
pub fn with_hard_link(path: &Path, finished: &Path) -> io::Result<()> {
    let link = |name: &Path| fs::hard_link(finished, name).and_then(|()| File::open(name));
    let draft = Builder::new().make_in(folder_of(path), link)?;
    copy_access(path, draft.as_file());
    rename(draft, path).map(drop)
}

fn rename(draft: NamedTempFile, path: &Path) -> io::Result<File> {
    // Some file systems report a full disk only now.
    draft.as_file().sync_all()?;
    Ok(draft.persist(path)?)
}

/// Only root may give a file away, and some file systems keep neither owners nor modes.
fn copy_access(old: &Path, new: &File) {
    if let Ok(old) = old.metadata() {
        let _ = fchown(new, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(new, None, Some(old.gid())));
        let _ = new.set_permissions(old.permissions());
    }
}

/// The folder is not ours to change, or the file is a mount point.
fn forbids_renaming(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy | CrossesDevices)
}

/// Reserves the room first, so that a full disk leaves the old content.
fn overwrite(path: &Path, mut content: impl Read + Seek) -> io::Result<File> {
    let mut file = File::options().write(true).open(path)?;
    let len = content.seek(SeekFrom::End(0))?;
    match rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, len.max(1)) {
        Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => content.rewind()?,
        Err(error) => return Err(error.into()),
    }
    io::copy(&mut content, &mut file)?;
    file.set_len(len).map(|()| file)
}
