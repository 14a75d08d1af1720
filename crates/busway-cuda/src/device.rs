//! GPUs and their properties.

use std::ffi::{CStr, c_char, c_int};

use crate::{
    Result, call, query,
    sys::{CUdevice, CUdevice_attribute, CUuuid},
};

/// A GPU, numbered as `CUDA_VISIBLE_DEVICES` lists them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device(pub(crate) CUdevice);

impl Device {
    /// Initialises the driver if necessary, and counts the visible GPUs.
    pub fn count() -> Result<usize> {
        // SAFETY: the only pointer is to a local.
        let count: c_int = unsafe {
            call!(cuInit(0))?;
            query!(|out| cuDeviceGetCount(out))?
        };
        Ok(count as usize)
    }

    /// Initialises the driver if necessary, and returns the GPU with this ordinal.
    pub fn get(ordinal: usize) -> Result<Self> {
        let ordinal = c_int::try_from(ordinal).unwrap_or(c_int::MAX);
        // SAFETY: the only pointer is to a local.
        unsafe {
            call!(cuInit(0))?;
            query!(|out| cuDeviceGet(out, ordinal)).map(Self)
        }
    }

    pub fn as_raw(self) -> CUdevice {
        self.0
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: the buffer holds `len` bytes.
        read_text(|text, len| unsafe { call!(cuDeviceGetName(text, len, self.0)) })
    }

    /// Returns the PCI address in sysfs format, such as `0000:1b:00.0`.
    pub fn pci_address(self) -> Result<String> {
        // SAFETY: the buffer holds `len` bytes.
        read_text(|text, len| unsafe { call!(cuDeviceGetPCIBusId(text, len, self.0)) })
            .map(|address| address.to_ascii_lowercase())
    }

    /// Returns the UUID in NVML's format, without the `GPU-` prefix.
    pub fn uuid(self) -> Result<String> {
        // SAFETY: the only pointer is to a local.
        let uuid: CUuuid = unsafe { query!(|out| cuDeviceGetUuid_v2(out, self.0)) }?;
        let hex = format!("{:032x}", u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8)));
        Ok([0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]).join("-"))
    }

    pub fn memory(self) -> Result<usize> {
        // SAFETY: the only pointer is to a local.
        unsafe { query!(|out| cuDeviceTotalMem_v2(out, self.0)) }
    }

    pub fn can_access(self, peer: Self) -> Result<bool> {
        // SAFETY: the only pointer is to a local.
        unsafe { query!(|out| cuDeviceCanAccessPeer(out, self.0, peer.0)) }
            .map(|can: c_int| can != 0)
    }

    pub fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        // SAFETY: the only pointer is to a local.
        unsafe { query!(|out| cuDeviceGetAttribute(out, attribute, self.0)) }
    }

    /// Whether the GPU accesses pageable memory directly, as integrated and NVLink-C2C GPUs do.
    pub fn shares_host_memory(self) -> Result<bool> {
        use CUdevice_attribute as Attribute;
        let host_page_tables =
            Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0
            || self.attribute(host_page_tables)? != 0)
    }
}

impl busway_host::NumaLocality for Device {
    fn sysfs_address(&self) -> Option<String> {
        self.pci_address().ok()
    }
}

fn read_text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut text = [0u8; 256];
    fill(text.as_mut_ptr().cast(), text.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}
