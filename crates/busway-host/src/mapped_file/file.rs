//! The file behind a mapping: its change time, and its lease.

use std::{
    ffi::c_int,
    fs::{self, File, Metadata},
    io,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
    time::{Duration, SystemTime},
};

use linux_raw_sys::general::{F_OWNER_TID, F_SETOWN_EX, f_owner_ex};

use super::{Refusal, descriptor::Descriptor, file_system::FileSystem};

/// Two changes can get the same ctime if they are within one tick of the kernel's clock.
const SETTLING_TIME: Duration = Duration::from_millis(250);

/// Some file systems keep only whole seconds.
const COARSE_SETTLING_TIME: Duration = Duration::from_secs(2);

/// A write sets the ctime when it begins. One call moves at most 2 GB, which takes no longer than this.
const LONGEST_WRITE: Duration = Duration::from_secs(600);

fn open(path: &Path, flags: c_int) -> io::Result<File> {
    File::options().read(true).custom_flags(flags).open(path)
}

fn change_time(metadata: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH
        + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32)
}

/// Finds the target of a link in `/proc/self/map_files` without opening it, which could have side
/// effects on a device.
pub fn find(link: &Path) -> Result<(File, Metadata, FileSystem), Refusal> {
    // Only a privileged process may follow the link, which also reaches a deleted file.
    let found = open(link, libc::O_PATH)
        .or_else(|_| open(&fs::read_link(link)?, libc::O_PATH))
        .and_then(|found| Ok((found.metadata()?, found)));
    let (metadata, found) =
        found.ok().filter(|found| found.0.is_file()).ok_or(Refusal::Unreachable)?;
    let file_system = FileSystem::of(&found, change_time(&metadata)).ok_or(Refusal::FileSystem)?;
    Ok((found, metadata, file_system))
}

#[derive(Debug)]
pub struct OpenFile {
    descriptor: Descriptor,
    file_system: FileSystem,
    /// As it was when the file was opened.
    metadata: Metadata,
}

impl OpenFile {
    pub fn behind(link: &Path) -> Result<Self, Refusal> {
        let (found, metadata, file_system) = find(link)?;
        let settling =
            if metadata.ctime_nsec() == 0 { COARSE_SETTLING_TIME } else { SETTLING_TIME };
        if !change_time(&metadata).elapsed().is_ok_and(|age| age >= settling) {
            return Err(Refusal::Changing);
        }
        let reopen =
            || open(format!("/proc/self/fd/{}", found.as_raw_fd()).as_ref(), libc::O_NONBLOCK);
        let descriptor = Descriptor::new(&metadata, reopen).ok_or(Refusal::Unreachable)?;
        Ok(Self { descriptor, file_system, metadata })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.descriptor.fd()
    }

    pub fn len(&self) -> usize {
        self.metadata.len() as usize
    }

    pub fn has_unique_inode(&self) -> bool {
        self.file_system == FileSystem::Plain
    }

    pub fn is_owned(&self) -> bool {
        self.metadata.uid() == rustix::process::geteuid().as_raw()
    }

    pub fn is_unchanged(&self) -> bool {
        let first = &self.metadata;
        self.descriptor.status().is_some_and(|now| {
            [now.st_size, now.st_ctime, now.st_ctime_nsec as i64]
                == [first.len() as i64, first.ctime(), first.ctime_nsec()]
        })
    }

    /// Whether the call that set the ctime has certainly ended. `owner` is as for a lease.
    pub fn has_no_change_under_way(&self, owner: Option<i32>) -> bool {
        let has_no_writer = |owner| self.take_lease(owner).then(|| self.end_lease()).is_some();
        change_time(&self.metadata).elapsed().is_ok_and(|age| age >= LONGEST_WRITE)
            || owner.is_some_and(has_no_writer)
    }

    pub fn take_lease(&self, owner: i32) -> bool {
        let (fd, owner) =
            (self.fd().as_raw_fd(), f_owner_ex { type_: F_OWNER_TID as c_int, pid: owner });
        // The kernel counts no writer for shared memory that it opened itself, such as a memfd.
        let counts_writers = self.file_system != FileSystem::Overlay && self.metadata.nlink() > 0;
        // SAFETY: both commands get the argument that they expect. Without an owner, the kernel would
        // signal the whole process, and it forgets the owner whenever a lease ends.
        counts_writers
            && self.descriptor.status().is_some()
            && unsafe {
                libc::fcntl(fd, F_SETOWN_EX as c_int, &owner) == 0
                    && libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK) == 0
            }
    }

    pub fn has_lease(&self) -> bool {
        // SAFETY: the command takes no argument.
        unsafe { libc::fcntl(self.fd().as_raw_fd(), libc::F_GETLEASE) == libc::F_RDLCK }
    }

    pub fn end_lease(&self) {
        if self.descriptor.status().is_some() {
            // SAFETY: the command takes an integer.
            unsafe { libc::fcntl(self.fd().as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
        }
    }
}
