//! Whether two names lead to one file.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use crate::os;

/// Linux's own limit on symbolic links in a row.
const MAX_LINKS: usize = 40;
/// The usual file systems of macOS and Windows ignore case.
const IGNORES_CASE: bool = cfg!(any(target_os = "macos", windows));

#[derive(PartialEq, Eq)]
pub enum Identity {
    /// The file system, and the file's number in it.
    Existing([u64; 2]),
    /// Where a write would create the file.
    Absent(PathBuf),
}

impl Identity {
    pub fn of(path: &Path) -> io::Result<Self> {
        if os::is_device_name(path) {
            return Ok(Self::Absent(path.to_owned()));
        }
        os::id_at(path).map(Self::Existing).or_else(|_| {
            let file = link_chain(path)?.pop().unwrap_or_default();
            let folded = IGNORES_CASE.then(|| file.to_string_lossy().to_lowercase().into());
            Ok(Self::Absent(folded.unwrap_or(file)))
        })
    }

    pub fn of_open(file: &File) -> io::Result<Self> {
        os::id_of(file).map(Self::Existing)
    }

    /// Returns `None` unless the stream is redirected to or from a regular file.
    pub fn of_redirected(stream: impl os::Stream) -> Option<Self> {
        Self::of_open(&os::duplicate(stream).ok().filter(os::is_regular)?).ok()
    }

    pub fn is_at(&self, path: &Path) -> bool {
        Self::of(path).is_ok_and(|other| other == *self)
    }
}

/// The path and each target of its symbolic links in turn, with their folders resolved. The last
/// need not exist.
pub fn link_chain(path: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut chain, mut next) = (Vec::new(), os::normalized(path)?);
    while chain.len() < MAX_LINKS {
        let folder = folder_of(&next).canonicalize()?;
        let file = folder.join(next.file_name().ok_or(io::ErrorKind::InvalidFilename)?);
        let target = fs::read_link(&file);
        chain.push(file);
        match target {
            Ok(target) => next = folder.join(target),
            Err(_) => return Ok(chain),
        }
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
