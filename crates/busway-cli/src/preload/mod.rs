//! The embedded library: putting it on disk, and the variables that load it.

mod cache;

use std::{
    ffi::{OsStr, OsString},
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use rustix::fs::StatVfsMountFlags;

const LIBRARY: &[u8] = include_bytes!(env!("PRELOAD_PATH"));

/// glibc's loader expands `$PLATFORM`. musl's does not, finds no such file and carries on, where
/// finding this library would stop it from starting the program.
const LOADER_NAME: &str = "libbusway-$PLATFORM.so";

/// What `$PLATFORM` can be on x86-64. The first gets the file, and the others link to it.
const PLATFORMS: [&str; 3] = ["x86_64", "haswell", "xeon_phi"];

/// AddressSanitizer otherwise refuses to start behind any preloaded library.
pub const ASAN_OPTION: &str = "verify_asan_link_order=0";

/// A copy of the library on disk.
pub struct Preload {
    dir: PathBuf,
}

impl Preload {
    /// Puts the library in `dir`, readable by all, replacing any older one without disturbing the
    /// programs that have it loaded.
    pub fn install(dir: &Path) -> anyhow::Result<Self> {
        let dir = std::path::absolute(dir).context("the folder needs a name")?;
        check_loadable_name(&dir)?;
        write_library(&dir).with_context(|| format!("cannot write to {dir:?}"))?;
        if rustix::fs::statvfs(&dir)
            .is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
        {
            bail!("{dir:?} is on a noexec file system, from which no library loads");
        }
        Ok(Self { dir })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The file itself.
    pub fn library(&self) -> PathBuf {
        self.dir.join(file_name(PLATFORMS[0]))
    }

    /// The entry for `LD_PRELOAD`.
    pub fn entry(&self) -> PathBuf {
        self.dir.join(LOADER_NAME)
    }

    /// `LD_PRELOAD` with this library after the user's own, and without any other copy of busway's.
    pub fn added_to(&self, existing: &OsStr) -> OsString {
        let entry = self.entry();
        let is_kept = |path: &&[u8]| !path.is_empty() && !path.ends_with(LOADER_NAME.as_bytes());
        let mut entries: Vec<_> =
            existing.as_bytes().split(|byte| b" :".contains(byte)).filter(is_kept).collect();
        entries.push(entry.as_os_str().as_bytes());
        OsString::from_vec(entries.join(&b':'))
    }
}

fn file_name(platform: &str) -> String {
    LOADER_NAME.replace("$PLATFORM", platform)
}

fn check_loadable_name(dir: &Path) -> anyhow::Result<()> {
    let Some(name) = dir.to_str() else { bail!("{dir:?} is not valid UTF-8") };
    match name.chars().find(|&character| " :$".contains(character) || character.is_control()) {
        Some(character) => bail!("{dir:?} holds {character:?}, which LD_PRELOAD cannot carry"),
        None => Ok(()),
    }
}

fn write_library(dir: &Path) -> io::Result<()> {
    let name = file_name(PLATFORMS[0]);
    if !fs::read(dir.join(&name)).is_ok_and(|found| found == LIBRARY) {
        let new_dirs: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
        fs::create_dir_all(dir)?;
        // Whatever the umask: the point of installing is that another user can load it.
        new_dirs
            .iter()
            .try_for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(0o755)))?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(LIBRARY)?;
        file.as_file().set_permissions(Permissions::from_mode(0o755))?;
        file.persist(dir.join(&name))?;
    }
    PLATFORMS[1..].iter().try_for_each(|platform| {
        match symlink(&name, dir.join(file_name(platform))) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    })
}
