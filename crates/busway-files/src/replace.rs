//! Replaces a plain file so that a reader never sees half of it, and a failure leaves the old one.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    path::Path,
};

use tempfile::{Builder, NamedTempFile};

use crate::{identity::folder_of, os};

/// The check creates and changes no file.
pub fn check_writable(path: &Path) -> io::Result<()> {
    match File::options().write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            tempfile::tempfile_in(folder_of(path)).map(drop)
        }
        opened => opened.map(drop),
    }
}

/// Returns the new file, positioned at its end.
pub fn with_content(path: &Path, mut content: impl Read + Seek) -> io::Result<File> {
    let renamed = os::new_draft(folder_of(path)).and_then(|mut draft| {
        os::copy_access(path, draft.as_file());
        io::copy(&mut content, draft.as_file_mut())?;
        rename(draft, path)
    });
    match renamed {
        Err(error) if forbids_renaming(&error) && path.is_file() => overwrite(path, content),
        renamed => renamed,
    }
}

/// A hard link needs no disk space, and processes that write under the other name still reach the
/// file.
pub fn with_hard_link(path: &Path, finished: &Path) -> io::Result<()> {
    let link = |name: &Path| fs::hard_link(finished, name).and_then(|()| File::open(name));
    let draft = Builder::new().make_in(folder_of(path), link)?;
    os::copy_access(path, draft.as_file());
    rename(draft, path).map(drop)
}

fn rename(draft: NamedTempFile, path: &Path) -> io::Result<File> {
    // Some file systems report a full disk only now.
    draft.as_file().sync_all()?;
    Ok(draft.persist(path)?)
}

/// Whether the folder is not writable, or the file is a mount point.
fn forbids_renaming(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy | CrossesDevices)
}

/// Reserves the disk space first, so that a full disk leaves the old content intact.
fn overwrite(path: &Path, mut content: impl Read + Seek) -> io::Result<File> {
    let mut file = File::options().write(true).open(path)?;
    let len = content.seek(SeekFrom::End(0))?;
    reserve(&file, len)?;
    content.rewind()?;
    file.rewind()?;
    io::copy(&mut content, &mut file)?;
    file.set_len(len).map(|()| file)
}

#[cfg(target_os = "linux")]
fn reserve(file: &File, len: u64) -> io::Result<()> {
    use rustix::{fs::FallocateFlags, io::Errno};
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, len.max(1)) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
        result => Ok(result?),
    }
}

/// Without `fallocate`, the file is padded to its new length, and cut back if that fails.
#[cfg(not(target_os = "linux"))]
fn reserve(mut file: &File, len: u64) -> io::Result<()> {
    let old_len = file.seek(SeekFrom::End(0))?;
    let padded = io::copy(&mut io::repeat(0).take(len.saturating_sub(old_len)), &mut file);
    padded.map(drop).inspect_err(|_| drop(file.set_len(old_len)))
}
