//! What the programs that upload from mapped files share.

use std::{
    ffi::{CString, c_int},
    fs::{self, File},
    io::Write,
    os::fd::AsRawFd,
    path::Path,
    ptr, slice, thread,
    time::Duration,
};

use tempfile::TempPath;

use crate::gpu::*;

/// A write then always comes before a DMA that was left running.
pub const SLOW_DMAS: &[(&str, &str)] = &[("TEST_DRIVER_FILE_DELAY", "2")];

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

    /// This process's descriptors of this file.
    pub fn descriptors(&self) -> Vec<c_int> {
        let all = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let ours =
            all.filter(|entry| fs::read_link(entry.path()).is_ok_and(|path| path == *self.path));
        ours.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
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

pub fn can_mount() -> bool {
    let mut unshare = std::process::Command::new("unshare");
    unshare.args(["--mount", "true"]).output().is_ok_and(|output| output.status.success())
}

/// Binds `source` over `target` in this process alone or, given options, mounts an overlay there.
pub unsafe fn mount_privately(source: &Path, target: &Path, overlay: Option<&str>) {
    let text = |text: &str| CString::new(text).unwrap();
    let [source, target] = [source, target].map(|path| text(path.to_str().unwrap()));
    let (options, none) = (text(overlay.unwrap_or("")), ptr::null());
    let flags = if overlay.is_some() { 0 } else { libc::MS_BIND };
    assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
    assert_eq!(
        libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_PRIVATE, none.cast()),
        0
    );
    assert_eq!(
        libc::mount(
            source.as_ptr(),
            target.as_ptr(),
            c"overlay".as_ptr(),
            flags,
            options.as_ptr().cast()
        ),
        0
    );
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
