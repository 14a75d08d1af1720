//! The hidden folder that holds a save's files until they are whole.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
    process,
    time::Duration,
};

const PREFIX: &str = ".busway-draft-";
const LOCK: &str = "lock";

/// A lock may not show on another machine, so another checkpoint's draft must also be this old.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// It is removed when dropped. One that a killed process left is removed by a later save.
pub struct Draft {
    path: PathBuf,
    /// The start of the name of each draft for this checkpoint.
    prefix: String,
    /// Locked for as long as the save lives.
    lock: File,
    process: u32,
}

impl Draft {
    /// Makes a draft in `folder` for the checkpoint with this name.
    pub fn new(folder: &Path, name: impl Hash) -> io::Result<Self> {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let prefix = format!("{PREFIX}{:08x}-", hasher.finish() as u32);
        let path = folder.join(format!("{prefix}{:08x}", unique_number()));
        fs::create_dir(&path)?;
        // The lock gets its name only once it is held, or another save could find it free.
        let unnamed = path.join("new-lock");
        let locked = File::create_new(&unnamed).and_then(|lock| {
            let _ = lock.try_lock();
            fs::rename(&unnamed, path.join(LOCK)).map(|()| lock)
        });
        let lock = locked.inspect_err(|_| _ = fs::remove_dir_all(&path))?;
        Ok(Self { path, prefix, lock, process: process::id() })
    }

    pub fn shard(&self, number: usize) -> PathBuf {
        self.path.join(number.to_string())
    }

    /// `replace_file` has its file written here. `busway.save` needs the extension to make a file.
    pub fn file(&self) -> PathBuf {
        self.path.join("file.new")
    }

    pub fn index(&self) -> PathBuf {
        self.path.join("index")
    }

    /// An index for the checkpoint that is being replaced.
    pub fn old_index(&self) -> PathBuf {
        self.path.join("old-index")
    }

    /// Where a checkpoint's new folder is put together.
    pub fn folder(&self) -> PathBuf {
        self.path.join("folder")
    }

    /// Frees the room that killed saves took.
    pub fn remove_abandoned_neighbours(&self) {
        let folder = self.path.parent().unwrap_or(&self.path);
        remove_abandoned(folder, &self.prefix, Some(&self.path));
    }
}

/// Removes each draft in the folder that no save holds, whichever checkpoint it is for.
pub fn remove_abandoned_drafts(folder: &Path) {
    remove_abandoned(folder, PREFIX, None);
}

/// A draft with this prefix need not be old.
fn remove_abandoned(folder: &Path, prefix: &str, own: Option<&Path>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name(), entry.path());
        let Some(name) = name.to_str().filter(|name| name.starts_with(PREFIX)) else {
            continue;
        };
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        let is_old = age().is_some_and(|age| age > ABANDONED_AFTER);
        let is_abandoned = match File::options().write(true).open(path.join(LOCK)) {
            Ok(lock) => (is_old || name.starts_with(prefix)) && lock.try_lock().is_ok(),
            Err(_) => is_old,
        };
        if is_abandoned && Some(&*path) != own {
            let _ = fs::remove_dir_all(path);
        }
    }
}

/// A forked child has its parent's random numbers, but not its ID.
pub fn unique_number() -> u32 {
    fastrand::u32(..) ^ process::id()
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.process == process::id() {
            // NFS keeps the lock's file while it is open, and with it the folder.
            let _ = File::open("/dev/null").map(|null| self.lock = null);
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}
