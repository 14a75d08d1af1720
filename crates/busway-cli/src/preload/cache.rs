//! Where the library goes when the user names no folder.

use std::{
    env,
    fs::DirBuilder,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};

use super::{Preload, check_loadable_name};

impl Preload {
    /// Installs the library under its hash in this user's cache or, failing that, in a temporary
    /// folder.
    pub fn cached() -> anyhow::Result<Self> {
        let mut failures = Vec::new();
        for dir in [user_cache(), Some(temporary_cache())].into_iter().flatten() {
            match make_private(&dir).and_then(|()| Self::install(&dir.join(env!("PRELOAD_HASH")))) {
                Ok(preload) => return Ok(preload),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        bail!(
            "there is nowhere to unpack busway's library ({}). Set XDG_CACHE_HOME to a writable folder",
            failures.join("; ")
        )
    }

    /// Whether a reboot or a clean-up may remove the library.
    pub fn is_temporary(&self) -> bool {
        self.dir.starts_with(temporary_cache())
    }
}

fn user_cache() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(cache.join("busway"))
}

fn temporary_cache() -> PathBuf {
    env::temp_dir().join(format!("busway-{}", rustix::process::geteuid().as_raw()))
}

/// Whoever can write here can run code in the user's programs.
fn make_private(dir: &Path) -> anyhow::Result<()> {
    check_loadable_name(dir)?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot create {dir:?}"))?;
    let user = rustix::process::geteuid().as_raw();
    let (link, target) = (dir.symlink_metadata()?, dir.metadata()?);
    let is_private = link.uid() == user && target.uid() == user && target.mode() & 0o022 == 0;
    ensure!(is_private, "other users can write to {dir:?}");
    Ok(())
}
