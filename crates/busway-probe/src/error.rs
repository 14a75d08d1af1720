//! Why the machine could not be measured.

use std::env::consts::{ARCH, OS};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "GPU features need x86-64 Linux with glibc and an NVIDIA GPU, and this is {OS} on {ARCH}"
    )]
    UnsupportedPlatform,
    #[cfg(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu"))]
    #[error(transparent)]
    Cuda(#[from] busway::cuda::Error),
    #[error(
        "the {route} copy corrupted its data. If the plain copy does this too, check the \
         card's seating and riser; if only busway's does, please report it"
    )]
    Corrupted { route: &'static str },
    #[error(
        "NVML, the library behind nvidia-smi, is not usable ({0}). In a container, add `utility` to \
         NVIDIA_DRIVER_CAPABILITIES"
    )]
    NoNvml(String),
}
