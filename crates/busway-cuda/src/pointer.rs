//! Pointer attributes: the kind of memory at an address, and the allocation that holds it.

use std::{ffi::c_void, ops::Range};

use crate::{
    Device, DevicePtr, Result, call, query,
    sys::{CUDA_POINTER_ATTRIBUTE_ACCESS_FLAGS as Access, CUmemorytype, CUpointer_attribute},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    /// The driver does not know the address, so it is ordinary host memory or is not mapped.
    Pageable,
    Pinned,
    Managed,
    Device(Device),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PointerInfo {
    pub kind: MemoryKind,
    /// The allocation that holds the address. For virtual memory it is the whole reservation.
    pub allocation: Range<DevicePtr>,
    /// Whether the current context may both read and write at the address.
    pub is_read_write: bool,
}

impl PointerInfo {
    pub fn of(address: DevicePtr) -> Result<Self> {
        use CUpointer_attribute as Attribute;
        let mut memory_type: CUmemorytype = crate::sys::CUmemorytype_enum(0);
        let (mut managed, mut access) = (0u32, 0u32);
        let (mut ordinal, mut start, mut size) = (0i32, 0u64, 0usize);
        let pairs: [(Attribute, *mut c_void); 6] = [
            (Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut memory_type).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, (&raw mut access).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut start).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut size).cast()),
        ];
        let (mut names, mut outputs) = (pairs.map(|pair| pair.0), pairs.map(|pair| pair.1));
        let count = pairs.len() as u32;
        // SAFETY: each output has the type of its attribute. The address is only looked up.
        unsafe {
            call!(cuPointerGetAttributes(count, names.as_mut_ptr(), outputs.as_mut_ptr(), address))
        }?;

        let kind = match memory_type {
            _ if managed != 0 => MemoryKind::Managed,
            CUmemorytype::CU_MEMORYTYPE_HOST => MemoryKind::Pinned,
            CUmemorytype::CU_MEMORYTYPE_DEVICE => MemoryKind::Device(Device(ordinal)),
            _ => MemoryKind::Pageable,
        };
        Ok(Self {
            kind,
            allocation: start..start + size as u64,
            is_read_write: access == Access::CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE.0,
        })
    }

    /// Returns the end of the physical mapping that holds a device address. A virtual memory
    /// reservation can hold many mappings, with holes between them.
    pub fn mapping_end(address: DevicePtr) -> Result<DevicePtr> {
        let mut size = 0;
        // SAFETY: both pointers are to locals. The address is only looked up.
        let start: DevicePtr =
            unsafe { query!(|out| cuMemGetAddressRange_v2(out, &mut size, address)) }?;
        Ok(start + size as u64)
    }
}
