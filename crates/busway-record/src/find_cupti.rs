//! Finds a CUPTI that suits the driver, as near to the program as there is one.

use std::{
    env,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use busway_cuda::{cupti::Api, installs};

use crate::maps::Mapping;

/// Names the library, in place of the search.
const CHOICE: &str = "BUSWAY_CUPTI";
/// Within `site-packages`.
const IN_WHEELS: [&str; 3] =
    ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib", "triton/backends/nvidia/lib/cupti"];

/// The library that tracing started with. It is global since CUPTI passes no user data to its buffer
/// callbacks.
pub static CUPTI: OnceLock<&'static Api> = OnceLock::new();

pub fn load(loaded: &[Mapping]) -> Result<&'static Api, String> {
    if let Some(path) = env::var_os(CHOICE).filter(|path| !path.is_empty()) {
        return Api::load(path.as_ref())
            .map_err(|error| format!("{error}. Set {CHOICE} to a libcupti.so, or unset it"));
    }
    let versions = installs::versions();
    let names: Vec<_> = versions.iter().map(|version| format!("libcupti.so.{version}")).collect();
    let in_folders = |folders: Vec<PathBuf>| {
        folders.into_iter().flat_map(|dir| names.iter().map(move |name| dir.join(name)))
    };
    // Two copies in one process would fight over the driver.
    let own = loaded.iter().filter(|file| file.file_name().starts_with("libcupti"));
    own.map(|file| PathBuf::from(&file.path))
        .chain(in_folders(near_the_program(loaded)))
        .chain(names.iter().map(PathBuf::from))
        .chain(in_folders(installs::toolkits()))
        .find_map(|path| Api::load(&path).ok())
        .ok_or_else(|| {
            let wheel = if versions[0] >= 13 { "nvidia-cuda-cupti" } else { "nvidia-cuda-cupti-cu12" };
            format!(
                "there is no libcupti. In the program's Python environment, run `pip install {wheel}`; or set {CHOICE} to the library"
            )
        })
}

/// In the Python environments that the program loaded from, and beside its CUDA runtime.
fn near_the_program(loaded: &[Mapping]) -> Vec<PathBuf> {
    let is_packages =
        |dir: &&Path| dir.ends_with("site-packages") || dir.ends_with("dist-packages");
    let folders = loaded.iter().filter_map(Mapping::folder);
    let mut environments: Vec<_> =
        folders.filter_map(|dir| dir.ancestors().find(is_packages)).map(Path::to_owned).collect();
    // An environment that is active serves a native program too.
    environments.extend(installs::active_environments());
    environments.dedup();
    let runtimes = loaded.iter().filter(|file| file.file_name().starts_with("libcudart"));
    let wheels = environments.iter().flat_map(|dir| IN_WHEELS.map(|wheel| dir.join(wheel)));
    wheels.chain(runtimes.filter_map(Mapping::folder).map(Path::to_owned)).collect()
}
