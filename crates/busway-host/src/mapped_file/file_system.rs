//! The file systems on which a file's ctime shows every change to its pages.
//!
//! Network and FUSE file systems are not among them: they drop cached pages on a server's word.

use std::{fs::File, sync::OnceLock, time::SystemTime};

const EXT4: i64 = 0xEF53;
const XFS: i64 = 0x5846_5342;
const F2FS: i64 = 0xF2F5_2010;
const ZFS: i64 = 0x2FC1_2FC1;
const TMPFS: i64 = 0x0102_1994;
const SQUASHFS: i64 = 0x7371_7368;
const EROFS: i64 = 0xE0F5_E1E2;
const BTRFS: i64 = 0x9123_683E;
const OVERLAY: i64 = 0x794C_7630;

static PROCESS_START: OnceLock<SystemTime> = OnceLock::new();

/// Call it before the program can have mapped a file. Without it, no file on an overlay is accepted.
pub fn note_process_start() {
    PROCESS_START.get_or_init(SystemTime::now);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileSystem {
    Plain,
    /// Files in different subvolumes can have the same device and inode in the maps.
    Btrfs,
    /// So can files in different layers. A lease also misses a writable mapping of the layer's file.
    Overlay,
}

impl FileSystem {
    pub fn of(file: &File, changed: SystemTime) -> Option<Self> {
        match rustix::fs::fstatfs(file).ok()?.f_type {
            EXT4 | XFS | F2FS | ZFS | TMPFS | SQUASHFS | EROFS => Some(Self::Plain),
            BTRFS => Some(Self::Btrfs),
            // A change copies the file to the upper layer, while older mappings keep the lower one.
            OVERLAY => (changed < *PROCESS_START.get()?).then_some(Self::Overlay),
            _ => None,
        }
    }
}
