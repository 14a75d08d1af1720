//! The folders outside the loader's search path in which NVIDIA's libraries may be installed.

use std::{
    env,
    path::{Path, PathBuf},
};

use crate::driver;

/// Returns the CUDA major versions that both our bindings and the driver support, newest first.
pub fn versions() -> &'static [u32] {
    let mut version = 0;
    let get = driver::loaded().and_then(|api| api.cuDriverGetVersion);
    // SAFETY: the pointer is to a local, and this function needs no `cuInit`.
    get.map(|get| unsafe { get(&mut version) });
    if version >= 13_000 { &[13, 12] } else { &[12] }
}

/// Returns the `site-packages` folders of the active Python environments.
pub fn active_environments() -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let pythons = active.filter_map(|dir| Path::new(&dir).join("lib").read_dir().ok()).flatten();
    let pythons =
        pythons.flatten().filter(|dir| dir.file_name().as_encoded_bytes().starts_with(b"python"));
    pythons.map(|dir| dir.path().join("site-packages")).collect()
}

/// Returns the library folders of each CUDA toolkit.
pub fn toolkits() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let roots = named.map(PathBuf::from).chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let folders = ["lib64", "lib", "extras/CUPTI/lib64"];
    roots
        .filter(|root| root.is_absolute())
        .flat_map(|root| folders.map(|folder| root.join(folder)))
        .collect()
}
