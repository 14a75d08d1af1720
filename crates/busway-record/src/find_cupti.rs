//! Finds a CUPTI library that matches the driver, preferring the one that the program uses.

use std::{
    env,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use busway_cuda::{cupti::Api, installs};

use crate::maps::Mapping;

/// This environment variable gives the library's path, and disables the search.
const PATH_VARIABLE: &str = "BUSWAY_CUPTI";
/// Where pip wheels install CUPTI, relative to `site-packages`.
const WHEEL_FOLDERS: [&str; 3] =
    ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib", "triton/backends/nvidia/lib/cupti"];

/// The library that tracing started with. It is global since CUPTI passes no user data to its buffer
/// callbacks.
pub static CUPTI: OnceLock<&'static Api> = OnceLock::new();

pub fn load(loaded: &[Mapping]) -> Result<&'static Api, String> {
    if let Some(path) = env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
        return Api::load(path.as_ref()).map_err(|error| {
            format!("{error}. Set {PATH_VARIABLE} to a libcupti.so, or unset it")
        });
    }
    let versions = installs::versions();
    let names: Vec<_> = versions.iter().map(|version| format!("libcupti.so.{version}")).collect();
    let in_folders = |folders: Vec<PathBuf>| {
        folders.into_iter().flat_map(|dir| names.iter().map(move |name| dir.join(name)))
    };
    // A copy that is already loaded comes first, since two copies in one process would conflict.
    let already_loaded = loaded.iter().filter(|file| file.file_name().starts_with("libcupti"));
    already_loaded.map(|file| PathBuf::from(&file.path))
        .chain(in_folders(program_folders(loaded)))
        .chain(names.iter().map(PathBuf::from))
        .chain(in_folders(installs::toolkits()))
        .find_map(|path| Api::load(&path).ok())
        .ok_or_else(|| {
            let wheel = if versions[0] >= 13 { "nvidia-cuda-cupti" } else { "nvidia-cuda-cupti-cu12" };
            format!(
                "there is no libcupti. In the program's Python environment, run `pip install {wheel}`; or set {PATH_VARIABLE} to the library"
            )
        })
}

/// Returns the wheel folders of the program's Python environments, and the folder of its CUDA
/// runtime.
fn program_folders(loaded: &[Mapping]) -> Vec<PathBuf> {
    let is_packages =
        |dir: &&Path| dir.ends_with("site-packages") || dir.ends_with("dist-packages");
    let folders = loaded.iter().filter_map(Mapping::folder);
    let mut environments: Vec<_> =
        folders.filter_map(|dir| dir.ancestors().find(is_packages)).map(Path::to_owned).collect();
    // An active Python environment can supply CUPTI to a native program too.
    environments.extend(installs::active_environments());
    environments.dedup();
    let runtimes = loaded.iter().filter(|file| file.file_name().starts_with("libcudart"));
    let wheels = environments.iter().flat_map(|dir| WHEEL_FOLDERS.map(|wheel| dir.join(wheel)));
    wheels.chain(runtimes.filter_map(Mapping::folder).map(Path::to_owned)).collect()
}
