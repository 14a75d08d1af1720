//! Checks on the device memory of a batch.

use busway_cuda::{DevicePtr, MemoryKind, PointerInfo};

use crate::{DeviceMemory, Engine, Error, Result};

pub(crate) fn check_room(memory: &impl DeviceMemory, size: usize) -> Result<DevicePtr> {
    match memory.size() {
        room if size <= room => Ok(memory.address()),
        room => Err(Error::Layout(format!("{size} bytes do not fit a device buffer of {room}"))),
    }
}

impl Engine {
    /// Refuses another GPU's memory, on which a kernel would fault and so end the context.
    pub(crate) fn check_device(
        &self,
        parts: impl Iterator<Item = (DevicePtr, usize)>,
    ) -> Result<()> {
        let mut known = 0..0;
        for (address, _) in parts.filter(|part| part.1 > 0) {
            if !known.contains(&address) {
                let info = PointerInfo::of(address)?;
                if ![MemoryKind::Device(self.device), MemoryKind::Managed].contains(&info.kind) {
                    return Err(Error::WrongDevice);
                }
                known = info.allocation;
            }
        }
        Ok(())
    }
}
