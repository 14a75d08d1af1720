//! Why a file could not be read as a machine.

use std::io;

/// Several times the size of the largest bug report, once decompressed.
pub const MAX_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Read(#[from] io::Error),
    #[error("it holds more than {} MiB. Cut it down to the `lspci -vv` and `nvidia-smi -q` parts", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it is not a machine saved by busway ({0}). Make one with `busway check --save FILE`")]
    NotSaved(String),
    #[error("it was saved in format {0} by a newer busway. Upgrade busway to read it")]
    TooNew(u32),
    #[error("it lists PCI devices, but no discrete GPU. Give the whole of `sudo lspci -vv`")]
    NoGpu,
    #[error(
        "it is not a saved machine, nor the output of `sudo lspci -vv` or `nvidia-smi -q`, nor an \
         nvidia-bug-report.log.gz. Give one of those"
    )]
    Unknown,
    #[error("it shows no GPU. {0}")]
    Incomplete(String),
    #[error(
        "it holds {0} dumps or saved machines, one after another. Give them one at a time, or all to \
         `busway compare`"
    )]
    Several(usize),
    #[error(
        "it joins files of which only some are gzipped, or UTF-16. Give them one at a time, or join \
         plain text"
    )]
    MixedEncodings,
}
