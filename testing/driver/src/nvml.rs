//! Enough of NVML to describe a Gen5 x16 link. It has no byte counters, as older cards have none.

use std::ffi::{CStr, c_char, c_uint};

use crate::settings::setting;

const SUCCESS: c_uint = 0;
const NOT_FOUND: c_uint = 6;

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> c_uint {
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> c_uint {
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut c_char, _len: c_uint) -> c_uint {
    // SAFETY: NVML's buffers for this hold 80 bytes.
    unsafe { libc::strcpy(out, c"580.0.0".as_ptr()) };
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: &mut usize) -> c_uint {
    // SAFETY: the caller passes a C string.
    let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
    let uuid_of = |gpu: usize| {
        [4, 2, 2, 2, 6].map(|bytes| format!("{:02x}", 0xA0 + gpu).repeat(bytes)).join("-")
    };
    let Some(gpu) = (0..16).find(|&gpu| uuid == format!("GPU-{}", uuid_of(gpu))) else {
        return NOT_FOUND;
    };
    *out = gpu + 1;
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: &mut c_uint) -> c_uint {
    *count = setting("GPUS").unwrap_or(1) as c_uint;
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(gpu: c_uint, out: &mut usize) -> c_uint {
    *out = gpu as usize + 1;
    SUCCESS
}

/// After its version, the struct has the total, reserved, free and used bytes.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(_gpu: usize, out: &mut [u64; 5]) -> c_uint {
    out[1..].copy_from_slice(&[8 << 30, 0, 6 << 30, 2 << 30]);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPcieThroughput(
    _gpu: usize,
    is_receive: c_uint,
    kib_per_s: &mut c_uint,
) -> c_uint {
    *kib_per_s = if is_receive == 1 { 20 << 20 } else { 1 << 20 };
    SUCCESS
}

macro_rules! readings {
    ($($name:ident $value:expr,)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(_gpu: usize, out: &mut c_uint) -> c_uint {
            *out = $value;
            SUCCESS
        }
    )*};
}

readings! {
    nvmlDeviceGetMaxPcieLinkGeneration 5,
    nvmlDeviceGetCurrPcieLinkGeneration setting("GENERATION").unwrap_or(5) as c_uint,
    nvmlDeviceGetMaxPcieLinkWidth 16,
    nvmlDeviceGetCurrPcieLinkWidth 16,
    nvmlDeviceGetPcieReplayCounter 7,
    // This writes only the struct's first field, the GPU's utilisation.
    nvmlDeviceGetUtilizationRates if setting("BUSY").is_some() { 95 } else { 0 },
}
