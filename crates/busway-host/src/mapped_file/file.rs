//! Our own descriptor of a mapped file: its change time, and its lease.

use std::{
    ffi::c_int,
    fs::{self, File, Metadata},
    mem::{self, ManuallyDrop},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
    time::{Duration, SystemTime},
};

use linux_raw_sys::general::{F_OWNER_TID, F_SETOWN_EX, f_owner_ex};

use super::{Refusal, file_system::FileSystem};

/// Two changes can get the same ctime if they are within one tick of the kernel's clock. This is also
/// long enough for a direct write that began before it to have ended.
const SETTLING_TIME: Duration = Duration::from_millis(250);

/// Some file systems keep only whole seconds.
const COARSE_SETTLING_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Version {
    inode: u64,
    len: u64,
    changed: SystemTime,
}

impl Version {
    fn of(metadata: &Metadata) -> Self {
        let since_1970 =
            Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        let changed = SystemTime::UNIX_EPOCH + since_1970;
        Self { inode: metadata.ino(), len: metadata.len(), changed }
    }
}

#[derive(Debug)]
pub struct OpenFile {
    file: ManuallyDrop<File>,
    file_system: FileSystem,
    version: Version,
}

impl OpenFile {
    /// Opens the target of a link in `/proc/self/map_files`.
    pub fn behind(link: &Path) -> Result<Self, Refusal> {
        let open = |path: &Path, flags| File::options().read(true).custom_flags(flags).open(path);
        // Only a privileged process may follow the link, which also reaches a deleted file. `O_PATH`
        // does not open a device, for which that could have side effects.
        let found = open(link, libc::O_PATH)
            .or_else(|_| open(&fs::read_link(link)?, libc::O_PATH))
            .and_then(|found| Ok((found.metadata()?, found)));
        let (metadata, found) =
            found.ok().filter(|found| found.0.is_file()).ok_or(Refusal::Unreachable)?;
        let version = Version::of(&metadata);
        let file_system = FileSystem::of(&found, version.changed).ok_or(Refusal::FileSystem)?;
        let settling =
            if metadata.ctime_nsec() == 0 { COARSE_SETTLING_TIME } else { SETTLING_TIME };
        if !version.changed.elapsed().is_ok_and(|age| age >= settling) {
            return Err(Refusal::Changing);
        }
        let path = format!("/proc/self/fd/{}", found.as_raw_fd());
        let file = open(path.as_ref(), libc::O_NONBLOCK).map_err(|_| Refusal::Unreachable)?;
        let file = Self { file: ManuallyDrop::new(file), file_system, version };
        if file.is_locked() { Err(Refusal::Unreachable) } else { Ok(file) }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn len(&self) -> usize {
        self.version.len as usize
    }

    pub fn has_unique_inode(&self) -> bool {
        self.file_system == FileSystem::Plain
    }

    pub fn is_unchanged(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| Version::of(&metadata) == self.version)
    }

    pub fn take_lease(&self, owner: i32) -> bool {
        let owner = f_owner_ex { type_: F_OWNER_TID as c_int, pid: owner };
        // SAFETY: both commands get the argument that they expect. Without an owner, the kernel would
        // signal the whole process, and it forgets the owner whenever a lease ends.
        self.file_system != FileSystem::Overlay
            && unsafe {
                libc::fcntl(self.file.as_raw_fd(), F_SETOWN_EX as c_int, &owner) == 0
                    && libc::fcntl(self.file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
            }
    }

    pub fn has_lease(&self) -> bool {
        // SAFETY: the command takes no argument.
        unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_GETLEASE) == libc::F_RDLCK }
    }

    pub fn end_lease(&self) {
        // SAFETY: the command takes an integer.
        unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
    }

    /// Whether any process, this one included, has a record lock on the file.
    fn is_locked(&self) -> bool {
        // SAFETY: zeros are a valid `flock` that covers the whole file, and the command takes one.
        unsafe {
            let mut lock = libc::flock { l_type: libc::F_WRLCK as _, ..mem::zeroed() };
            libc::fcntl(self.file.as_raw_fd(), libc::F_OFD_GETLK, &mut lock) != 0
                || c_int::from(lock.l_type) != libc::F_UNLCK
        }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        // A forked child's copy of the descriptor would keep the lease.
        self.end_lease();
        // Closing any descriptor of a file drops all of the process's record locks on it.
        if !self.is_locked() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}
