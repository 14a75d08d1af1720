//! File identity, streams, permissions and extended attributes on Windows.

use std::{
    fs::File,
    io,
    os::windows::fs::OpenOptionsExt,
    path::{self, Component, Path, PathBuf, Prefix},
};

use tempfile::NamedTempFile;

pub use std::os::windows::io::AsHandle as Stream;

/// Without this flag a folder cannot be opened.
const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;

/// The volume and the file's index on it. Asking for no access works on a locked file too.
pub fn id_at(path: &Path) -> io::Result<[u64; 2]> {
    id_of(&File::options().access_mode(0).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?)
}

pub fn id_of(file: &File) -> io::Result<[u64; 2]> {
    let found = winapi_util::file::information(file)?;
    Ok([found.volume_serial_number(), found.file_index()])
}

pub fn duplicate(stream: impl Stream) -> io::Result<File> {
    Ok(stream.as_handle().try_clone_to_owned()?.into())
}

pub fn is_regular(file: &File) -> bool {
    winapi_util::file::typ(file).is_ok_and(|kind| kind.is_disk())
}

/// Whether the path is `NUL`, the console or a named pipe. Even reading a pipe's metadata would
/// connect to it.
pub fn is_device_name(path: &Path) -> bool {
    let Ok(path) = path::absolute(path) else { return false };
    let Some(Component::Prefix(prefix)) = path.components().next() else { return false };
    let Prefix::DeviceNS(device) = prefix.kind() else { return false };
    ["NUL", "CON", "CONOUT$", "PIPE"].iter().any(|name| device.eq_ignore_ascii_case(name))
}

pub fn is_pipe_or_terminal(path: &Path) -> bool {
    is_device_name(path)
}

/// The path as the system reads it, which is without the dots and spaces at its end.
pub fn normalized(path: &Path) -> io::Result<PathBuf> {
    path::absolute(path)
}

/// Windows has no paths for a process's handles.
pub fn names_descriptor(_: &Path) -> bool {
    false
}

pub fn duplicate_named(_: &Path) -> io::Result<Option<File>> {
    Ok(None)
}

/// Only the write itself can tell.
pub fn is_read_only(_: &File) -> io::Result<bool> {
    Ok(false)
}

/// Only the write itself can tell.
pub fn check_stream_writable(_: &Path) -> io::Result<()> {
    Ok(())
}

pub fn new_draft(folder: &Path) -> io::Result<NamedTempFile> {
    NamedTempFile::new_in(folder)
}

/// The new file inherits its folder's access control list.
pub fn copy_access(_: &Path, _: &File) {}

pub fn mark_as_result(_: &File, _: usize) {}

/// Results are not marked on Windows.
pub fn is_marked_as_result(_: &Path) -> Option<bool> {
    None
}
