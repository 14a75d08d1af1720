//! The reasons why performance counters are unavailable, each with its fix.

use std::{fmt, fs};

use busway_cuda::cupti::{self, CUptiResult as Code};

#[derive(Debug)]
pub enum CounterError {
    OldCupti,
    /// Holds the chip's name.
    UnsupportedChip(String),
    Cupti(cupti::Error),
    Driver(busway_cuda::Error),
}

impl From<cupti::Error> for CounterError {
    fn from(error: cupti::Error) -> Self {
        Self::Cupti(error)
    }
}

impl From<busway_cuda::Error> for CounterError {
    fn from(error: busway_cuda::Error) -> Self {
        Self::Driver(error)
    }
}

/// Reads the driver's setting, since some versions of CUPTI report the restriction as an unknown
/// error.
fn are_counters_restricted() -> bool {
    let settings = fs::read_to_string("/proc/driver/nvidia/params").unwrap_or_default();
    settings.contains("RmProfilingAdminOnly: 1") && !rustix::process::geteuid().is_root()
}

fn fix_for(code: Option<Code>) -> &'static str {
    match code {
        Some(Code::CUPTI_ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES) => {
            "Ask the host's administrator to turn on profiling for this vGPU"
        }
        _ if code == Some(Code::CUPTI_ERROR_INSUFFICIENT_PRIVILEGES)
            || are_counters_restricted() =>
        {
            "The driver restricts performance counters to administrators. Run as root, in a container with `--cap-add SYS_ADMIN`; \
             or run `echo options nvidia NVreg_RestrictProfilingToAdminUsers=0 | sudo tee /etc/modprobe.d/nvidia-counters.conf` \
             and reboot"
        }
        Some(Code::CUPTI_ERROR_HARDWARE_BUSY) => {
            "Another process is using this GPU's performance counters. Stop it or, for DCGM, run `dcgmi profile --pause`"
        }
        Some(Code::CUPTI_ERROR_NOT_INITIALIZED) => {
            "Set BUSWAY_CUPTI to a libcupti.so of the driver's CUDA version, with libnvperf_host.so beside it"
        }
        _ => {
            "Performance counters need a Turing or later GPU that no other profiler is using, outside MPS and confidential computing"
        }
    }
}

impl fmt::Display for CounterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OldCupti => f.write_str(
                "this CUPTI is older than that of CUDA 12.6 Update 2. Run `pip install --upgrade nvidia-cuda-cupti-cu12`, \
                 or set BUSWAY_CUPTI to a newer libcupti.so",
            ),
            Self::UnsupportedChip(name) => {
                write!(f, "on a {name}, CUPTI cannot count loads and stores without replaying each kernel. Use Nsight Compute")
            }
            Self::Cupti(error) => write!(f, "{error}. {}", fix_for(error.code)),
            Self::Driver(error) => write!(f, "{error}"),
        }
    }
}
