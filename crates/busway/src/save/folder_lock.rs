//! Has the saves to one folder take turns at replacing its files.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// NFS shows other machines a lock on a plain file, and not one on a folder.
pub struct FolderLock {
    file: File,
    path: PathBuf,
}

impl FolderLock {
    /// Waits for the lock. Returns `None` where the file system has no locks.
    pub fn new(folder: &Path) -> Option<Self> {
        let path = folder.join(".busway-lock");
        // A file system whose inode numbers change must not keep this trying for ever.
        for _ in 0..1000 {
            let file = File::options().append(true).create(true).open(&path);
            // A killed save of another user may have left the file.
            let file = file.or_else(|_| File::open(&path)).ok()?;
            match file.lock() {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(_) => break,
                Ok(()) => {}
            }
            // The last holder has removed the file that it held.
            let held = file.metadata().map(|it| it.ino());
            if fs::metadata(&path).is_ok_and(|named| held.is_ok_and(|held| held == named.ino())) {
                return Some(Self { file, path });
            }
            let _ = file.unlock();
        }
        let _ = fs::remove_file(path);
        None
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing would leave it held by any child that was forked meanwhile.
        let _ = self.file.unlock();
    }
}
