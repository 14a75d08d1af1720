//! What the programs that upload from mapped files share.

use std::{
    ffi::c_int,
    fs::{self, File},
    io::Write,
    os::fd::AsRawFd,
    ptr, slice, thread,
    time::Duration,
};

use tempfile::TempPath;

use crate::gpu::*;

/// A file that nothing holds open, as a model's is.
pub struct DataFile {
    pub path: TempPath,
    pub bytes: Vec<u8>,
}

/// The temporary folder may be on an overlay, where busway pins no new file.
const FOLDER: &str = "/dev/shm";

impl DataFile {
    pub fn new(seed: u64, len: usize) -> Self {
        let is_overlay =
            |folder| rustix::fs::statfs(folder).unwrap().f_type == libc::OVERLAYFS_SUPER_MAGIC;
        let folder = Some(std::env::temp_dir()).filter(|folder| !is_overlay(folder.clone()));
        let mut file = tempfile::NamedTempFile::new_in(folder.unwrap_or(FOLDER.into())).unwrap();
        let bytes = noise(seed, len);
        file.write_all(&bytes).unwrap();
        Self { path: file.into_temp_path(), bytes }
    }

    pub fn open_for_writing(&self) -> File {
        File::options().read(true).write(true).open(&self.path).unwrap()
    }

    /// The descriptor is closed at once, as llama.cpp's is.
    pub unsafe fn map(&self) -> &'static [u8] {
        map(&File::open(&self.path).unwrap(), 0, self.bytes.len(), libc::MAP_SHARED, ptr::null())
    }

    /// How many of this process's mappings are of this file.
    pub fn mappings(&self) -> usize {
        fs::read_to_string("/proc/self/maps").unwrap().matches(self.path.to_str().unwrap()).count()
    }
}

/// A read-only mapping, which replaces any at `address` unless that is null.
pub unsafe fn map(
    file: &File,
    offset: usize,
    len: usize,
    flags: c_int,
    address: *const u8,
) -> &'static [u8] {
    let flags = if address.is_null() { flags } else { flags | libc::MAP_FIXED };
    let start =
        libc::mmap(address as _, len, libc::PROT_READ, flags, file.as_raw_fd(), offset as i64);
    assert_ne!(start, libc::MAP_FAILED);
    slice::from_raw_parts(start.cast(), len)
}

/// busway pins no file that has only just changed.
pub fn settle() {
    thread::sleep(Duration::from_millis(300));
}

/// A device buffer and a stream to upload on.
#[derive(Clone, Copy)]
pub struct Target {
    pub device: u64,
    pub stream: CUstream,
}

impl Target {
    pub unsafe fn new(len: usize) -> Self {
        start();
        Self { device: device_memory(len), stream: non_blocking_stream() }
    }

    pub unsafe fn upload(self, source: &[u8]) {
        upload(self.device, source, self.stream).unwrap();
    }

    /// Uploads the mapping, which must give these bytes.
    #[track_caller]
    pub unsafe fn check(self, source: &[u8], expected: &[u8]) {
        self.upload(source);
        assert_holds(self.device, expected, self.stream);
    }

    /// Uploads the mapping until busway has pinned it.
    #[track_caller]
    pub unsafe fn warm_up(self, source: &[u8], expected: &[u8]) {
        settle();
        for _ in 0..3 {
            self.check(source, expected);
            pause();
        }
    }
}
