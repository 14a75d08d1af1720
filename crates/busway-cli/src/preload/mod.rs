//! The embedded libraries: putting them on disk, and the variables that load them.

mod cache;

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{PermissionsExt, symlink},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, bail};
use rustix::fs::StatVfsMountFlags;

const LIBRARY: &[u8] = include_bytes!(env!("PRELOAD_PATH"));
const RECORDER: &[u8] = include_bytes!(env!("RECORDER_PATH"));

/// glibc's loader expands `$PLATFORM`. musl's does not, so it finds no file and carries on. If it
/// found this library, it would refuse to start the program.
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

    /// The path of the library's file.
    pub fn library(&self) -> PathBuf {
        self.dir.join(file_name(PLATFORMS[0]))
    }

    /// The entry for `LD_PRELOAD`.
    pub fn entry(&self) -> PathBuf {
        self.dir.join(LOADER_NAME)
    }

    /// Puts the recorder beside the library, and gives its path.
    pub fn recorder(&self) -> anyhow::Result<PathBuf> {
        let name = "libbusway-record.so";
        write_file(&self.dir, name, RECORDER)
            .with_context(|| format!("cannot write to {:?}", self.dir))?;
        Ok(self.dir.join(name))
    }

    /// Has `command` load the library.
    pub fn load_into(&self, command: &mut Command) {
        let mut asan_options = OsString::from(ASAN_OPTION);
        if let Some(own) = env::var_os("ASAN_OPTIONS") {
            asan_options.extend([":".into(), own]);
        }
        command.env("LD_PRELOAD", self.added_to_environment()).env("ASAN_OPTIONS", asan_options);
    }

    /// `LD_PRELOAD` with this library after the user's own, and without any other copy of busway's.
    pub fn added_to_environment(&self) -> OsString {
        let mut entries = other_preloads();
        if !entries.is_empty() {
            entries.push(":");
        }
        entries.push(self.entry());
        entries
    }
}

fn preloads() -> Vec<Vec<u8>> {
    let all = env::var_os("LD_PRELOAD").unwrap_or_default();
    all.as_bytes()
        .split(|byte| b" :".contains(byte))
        .filter(|entry| !entry.is_empty())
        .map(Vec::from)
        .collect()
}

fn is_ours(entry: &[u8]) -> bool {
    let names = PLATFORMS.map(file_name);
    names
        .iter()
        .map(String::as_str)
        .chain([LOADER_NAME])
        .any(|name| entry.ends_with(name.as_bytes()))
}

fn other_preloads() -> OsString {
    let others: Vec<_> = preloads().into_iter().filter(|entry| !is_ours(entry)).collect();
    OsString::from_vec(others.join(&b':'))
}

/// Restarts this command if busway's own library is in `LD_PRELOAD`. The library would otherwise
/// speed up the baseline copies that are being measured.
pub fn restart_without_preload() -> anyhow::Result<()> {
    if preloads().iter().any(|entry| is_ours(entry)) {
        let mut again = Command::new(env::current_exe()?);
        let error = again.args(env::args_os().skip(1)).env("LD_PRELOAD", other_preloads()).exec();
        return Err(error).context("cannot restart without busway's library. Unset LD_PRELOAD");
    }
    Ok(())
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

fn write_file(dir: &Path, name: &str, library: &[u8]) -> io::Result<()> {
    if !fs::read(dir.join(name)).is_ok_and(|found| found == library) {
        let new_dirs: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
        fs::create_dir_all(dir)?;
        // The umask is overridden, because other users must be able to load the library.
        new_dirs
            .iter()
            .try_for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(0o755)))?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(library)?;
        file.as_file().set_permissions(Permissions::from_mode(0o755))?;
        file.persist(dir.join(name))?;
    }
    Ok(())
}

fn write_library(dir: &Path) -> io::Result<()> {
    let name = file_name(PLATFORMS[0]);
    write_file(dir, &name, LIBRARY)?;
    PLATFORMS[1..].iter().try_for_each(|platform| {
        match symlink(&name, dir.join(file_name(platform))) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    })
}
