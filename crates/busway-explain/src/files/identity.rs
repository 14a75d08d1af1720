//! Whether two names lead to one file.

use std::{
    fs::{self, File, Metadata},
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

/// The kernel's own limit on symbolic links in a row.
const MOST_LINKS: usize = 40;

#[derive(PartialEq, Eq)]
pub enum Identity {
    /// The device and the inode.
    Existing(u64, u64),
    /// Where a write would create the file.
    Absent(PathBuf),
}

impl Identity {
    pub fn of(path: &Path) -> io::Result<Self> {
        match path.metadata() {
            Ok(found) => Ok(Self::from(&found)),
            Err(_) => Ok(Self::Absent(link_chain(path)?.pop().unwrap_or_default())),
        }
    }

    /// `None` unless the stream is redirected to or from a plain file.
    pub fn of_redirected(stream: impl AsFd) -> Option<Self> {
        let found = File::from(stream.as_fd().try_clone_to_owned().ok()?).metadata().ok()?;
        found.is_file().then(|| Self::from(&found))
    }

    pub fn is_at(&self, path: &Path) -> bool {
        Self::of(path).is_ok_and(|other| other == *self)
    }
}

impl From<&Metadata> for Identity {
    fn from(found: &Metadata) -> Self {
        Self::Existing(found.dev(), found.ino())
    }
}

/// The path and each target of its symbolic links in turn, with their folders resolved. The last
/// need not exist.
pub fn link_chain(path: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut chain, mut next) = (Vec::new(), path.to_owned());
    while chain.len() < MOST_LINKS {
        let folder = folder_of(&next).canonicalize()?;
        let file = folder.join(next.file_name().ok_or(io::ErrorKind::InvalidFilename)?);
        let target = fs::read_link(&file);
        chain.push(file);
        match target {
            Ok(target) => next = folder.join(target),
            Err(_) => return Ok(chain),
        }
    }
    Err(rustix::io::Errno::LOOP.into())
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
