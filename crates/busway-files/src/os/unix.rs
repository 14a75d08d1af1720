//! File identity, streams, permissions and extended attributes on Linux and macOS.

use std::{
    fs::{File, Permissions},
    io,
    os::{
        fd::{BorrowedFd, RawFd},
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, OFlags, XattrFlags},
    io::Errno,
};
use tempfile::NamedTempFile;

pub use std::os::fd::AsFd as Stream;

/// The device and the inode.
pub fn id_at(path: &Path) -> io::Result<[u64; 2]> {
    path.metadata().map(|found| [found.dev(), found.ino()])
}

pub fn id_of(file: &File) -> io::Result<[u64; 2]> {
    file.metadata().map(|found| [found.dev(), found.ino()])
}

pub fn duplicate(stream: impl Stream) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

pub fn is_regular(file: &File) -> bool {
    file.metadata().is_ok_and(|found| found.is_file())
}

/// Here a device is told by its metadata, and never by its name.
pub fn is_device_name(_: &Path) -> bool {
    false
}

pub fn is_pipe_or_terminal(path: &Path) -> bool {
    let kind = path.metadata().map(|found| found.file_type());
    kind.is_ok_and(|kind| kind.is_fifo() || kind.is_char_device())
}

/// The path as the system reads it.
pub fn normalized(path: &Path) -> io::Result<PathBuf> {
    Ok(path.to_owned())
}

/// `/dev/stdout` and `/dev/fd` lead to `/proc/PID/fd/NUMBER` on Linux, and to `/dev/fd/NUMBER` on
/// macOS.
fn descriptor_number(link: &Path) -> Option<RawFd> {
    let folder = link.parent()?;
    let is_listed =
        folder == Path::new("/dev/fd") || (link.starts_with("/proc") && folder.ends_with("fd"));
    link.file_name().filter(|_| is_listed)?.to_str()?.parse().ok()
}

pub fn names_descriptor(link: &Path) -> bool {
    descriptor_number(link).is_some()
}

/// Duplicates the descriptor that `link` names. Returns `None` if it is another process's.
pub fn duplicate_named(link: &Path) -> io::Result<Option<File>> {
    link.symlink_metadata()?;
    let is_own =
        link.starts_with("/dev") || link.starts_with(Path::new("/proc/self").canonicalize()?);
    let Some(number) = descriptor_number(link).filter(|_| is_own) else { return Ok(None) };
    #[allow(unsafe_code, reason = "no safe call takes a descriptor by its number")]
    // SAFETY: the system has just listed the descriptor, and it is borrowed only to be duplicated.
    duplicate(unsafe { BorrowedFd::borrow_raw(number) }).map(Some)
}

pub fn is_read_only(stream: &File) -> io::Result<bool> {
    Ok(rustix::fs::fcntl_getfl(stream)? & OFlags::RWMODE == OFlags::RDONLY)
}

/// Does not open the stream, because opening and closing a pipe would end it for its reader.
pub fn check_stream_writable(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::access(path, Access::WRITE_OK)?)
}

/// The umask applies, as it does to any new file.
pub fn new_draft(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
}

/// Failures are ignored: only root may change an owner, and some file systems keep no modes.
pub fn copy_access(old: &Path, new: &File) {
    if let Ok(old) = old.metadata() {
        let _ = fchown(new, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(new, None, Some(old.gid())));
        let _ = new.set_permissions(old.permissions());
    }
}

/// An extended attribute that holds the length of the result that busway wrote to a file.
const RESULT_LEN: &str = "user.busway.result_length";

/// Failures are ignored, since some file systems keep no extended attributes.
pub fn mark_as_result(file: &File, len: usize) {
    let _ =
        rustix::fs::fsetxattr(file, RESULT_LEN, len.to_string().as_bytes(), XattrFlags::empty());
}

/// Whether busway wrote the file as it is now, or `None` if its file system cannot tell.
pub fn is_marked_as_result(path: &Path) -> Option<bool> {
    let mut value = [0; 20];
    match rustix::fs::getxattr(path, RESULT_LEN, &mut value) {
        Ok(len) => Some(value[..len] == *path.metadata().ok()?.len().to_string().as_bytes()),
        Err(Errno::NOTSUP) => None,
        Err(_) => Some(false),
    }
}
