//! Whether an output's path leads to a stream or to a file.

use std::{
    fs::File,
    io::{self, Read, Seek},
    os::{
        fd::{AsFd, BorrowedFd, RawFd},
        unix::fs::FileTypeExt,
    },
    path::{Path, PathBuf},
};

use rustix::fs::{Access, OFlags};

use super::{
    STANDARD_STREAM,
    identity::{Identity, link_chain},
    replace,
};

pub enum Destination {
    /// A copy of one of this process's descriptors. It shares the original's offset, so neither
    /// writes over the other.
    Descriptor(File),
    /// A pipe, a terminal, another device, or another process's descriptor.
    Stream(PathBuf),
    /// A plain file, which may not exist yet, with its symbolic links resolved.
    File(PathBuf),
}

impl Destination {
    pub fn of(path: &Path) -> io::Result<Self> {
        if path == Path::new(STANDARD_STREAM) {
            return Self::duplicate(io::stdout());
        }
        let mut chain = link_chain(path)?;
        if let Some((link, number)) = chain.iter().find_map(|link| Some((link, descriptor(link)?)))
        {
            link.symlink_metadata()?;
            if !link.starts_with(Path::new("/proc/self").canonicalize()?) {
                return Ok(Self::Stream(link.clone()));
            }
            #[allow(unsafe_code, reason = "no safe call takes a descriptor by its number")]
            // SAFETY: /proc has just listed the descriptor, and it is borrowed only to be duplicated.
            return Self::duplicate(unsafe { BorrowedFd::borrow_raw(number) });
        }
        let file = chain.pop().unwrap_or_default();
        let Ok(found) = file.metadata() else { return Ok(Self::File(file)) };
        match (found.file_type(), Some(Identity::from(&found))) {
            (_, identity) if identity == Identity::of_redirected(io::stdout()) => {
                Self::duplicate(io::stdout())
            }
            (_, identity) if identity == Identity::of_redirected(io::stderr()) => {
                Self::duplicate(io::stderr())
            }
            (kind, _) if kind.is_file() => Ok(Self::File(file)),
            (kind, _) if kind.is_fifo() || kind.is_char_device() => Ok(Self::Stream(file)),
            _ => Err(io::Error::other("it is neither a file nor a stream")),
        }
    }

    fn duplicate(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self::Descriptor(stream.as_fd().try_clone_to_owned()?.into()))
    }

    pub fn identity(&self) -> io::Result<Identity> {
        match self {
            Self::Descriptor(stream) => Ok(Identity::from(&stream.metadata()?)),
            Self::Stream(path) | Self::File(path) => Identity::of(path),
        }
    }

    pub fn is_stderr(&self) -> bool {
        let stderr = Self::duplicate(io::stderr()).and_then(|stderr| stderr.identity());
        stderr.is_ok_and(|stderr| self.identity().is_ok_and(|own| own == stderr))
    }

    pub fn check_writable(&self) -> io::Result<()> {
        match self {
            Self::Descriptor(stream) => match rustix::fs::fcntl_getfl(stream)? & OFlags::RWMODE {
                OFlags::RDONLY => Err(io::Error::other("it is open only for reading")),
                _ => Ok(()),
            },
            // Opening and closing a pipe would end it for its reader.
            Self::Stream(path) => Ok(rustix::fs::access(path, Access::WRITE_OK)?),
            Self::File(path) => replace::check_writable(path),
        }
    }

    /// Gives the file for any further writes.
    pub fn write(&self, mut content: impl Read + Seek) -> io::Result<File> {
        let mut stream = match self {
            Self::Descriptor(stream) => stream.try_clone()?,
            Self::Stream(path) => File::options().append(true).open(path)?,
            Self::File(path) => return replace::with_content(path, content),
        };
        io::copy(&mut content, &mut stream).map(|_| stream)
    }

    /// Writes a finished file, which keeps its own name too.
    pub fn write_file(&self, finished: &Path) -> io::Result<()> {
        match self {
            Self::File(path) if replace::with_hard_link(path, finished).is_ok() => Ok(()),
            _ => self.write(File::open(finished)?).map(drop),
        }
    }
}

/// The number in `/proc/PID/fd/NUMBER`, where `/dev/stdout` and `/dev/fd` lead.
fn descriptor(link: &Path) -> Option<RawFd> {
    let is_listed = link.starts_with("/proc") && link.parent()?.ends_with("fd");
    link.file_name().filter(|_| is_listed)?.to_str()?.parse().ok()
}
