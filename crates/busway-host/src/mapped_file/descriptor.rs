//! Descriptors that busway keeps open among the program's own.
//!
//! Closing any descriptor of a file drops all of the process's record locks on it. A forked child's copy
//! would keep a lease after this process has gone. And the program may close one, and reuse its number.

use std::{
    ffi::c_int,
    fs::{File, Metadata},
    io, mem,
    os::{
        fd::{BorrowedFd, IntoRawFd, RawFd},
        unix::fs::MetadataExt,
    },
    sync::{Mutex, MutexGuard, Once, PoisonError},
};

use rustix::fs::Stat;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Entry {
    fd: RawFd,
    /// The device and the inode.
    identity: [u64; 2],
}

impl Entry {
    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: at worst the number is closed or the program's, which `status` finds out.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    /// `None` if the number no longer leads to our file.
    fn status(&self) -> Option<Stat> {
        rustix::fs::fstat(self.fd()).ok().filter(|it| [it.st_dev, it.st_ino] == self.identity)
    }

    /// Whether any process, this one included, has a record lock on the file.
    fn is_locked(&self) -> bool {
        // SAFETY: zeros are a valid `flock` that covers the whole file, and the command takes one.
        unsafe {
            let mut lock = libc::flock { l_type: libc::F_WRLCK as _, ..mem::zeroed() };
            libc::fcntl(self.fd, libc::F_OFD_GETLK, &mut lock) != 0
                || c_int::from(lock.l_type) != libc::F_UNLCK
        }
    }

    fn close(&self) {
        if self.status().is_some() {
            // SAFETY: the descriptor is ours, and nothing uses it afterwards.
            unsafe { libc::close(self.fd) };
        }
    }
}

struct Table {
    in_use: Vec<Entry>,
    /// These stay open while their file is locked, and serve again meanwhile.
    unused: Vec<Entry>,
}

static TABLE: Mutex<Table> = Mutex::new(Table { in_use: Vec::new(), unused: Vec::new() });

fn table() -> MutexGuard<'static, Table> {
    extern "C" fn in_child() {
        // A child inherits no record locks, so it can close them all.
        if let Ok(table) = &mut TABLE.try_lock() {
            let Table { in_use, unused } = &mut **table;
            in_use.drain(..).chain(unused.drain(..)).for_each(|entry| entry.close());
        }
    }
    static REGISTRATION: Once = Once::new();
    // SAFETY: the handler makes only system calls that are safe after `fork`.
    REGISTRATION.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub struct Descriptor(Entry);

impl Descriptor {
    /// `open` gives the file that has this metadata.
    pub fn new(metadata: &Metadata, open: impl FnOnce() -> io::Result<File>) -> Option<Self> {
        let (identity, mut table) = ([metadata.dev(), metadata.ino()], table());
        table.unused.retain(|entry| entry.status().is_some());
        let unused = table.unused.extract_if(.., |entry| entry.identity == identity).next();
        let entry = unused.or_else(|| Some(Entry { fd: open().ok()?.into_raw_fd(), identity }))?;
        table.in_use.push(entry);
        Some(Self(entry))
    }

    /// `None` if the program has closed the descriptor.
    pub fn status(&self) -> Option<Stat> {
        self.0.status()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let Table { in_use, unused } = &mut *table();
        unused.extend(in_use.extract_if(.., |entry| *entry == self.0).next());
        unused.extract_if(.., |entry| !entry.is_locked()).for_each(|entry| entry.close());
    }
}
