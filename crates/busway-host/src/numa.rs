//! The NUMA node that a GPU is attached to.

use std::{fs, ops::Range, path::Path};

use crate::Cpus;

/// A device that is attached to one NUMA node.
pub trait NumaLocality {
    /// As sysfs spells it, such as `0000:1b:00.0`.
    fn sysfs_address(&self) -> Option<String>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NumaNode {
    pub id: usize,
    pub cpus: Cpus,
}

impl NumaNode {
    /// The node nearest to a GPU, where the machine tells. Most virtual machines do not.
    pub fn near(device: impl NumaLocality) -> Option<Self> {
        Self::of_pci_device(Path::new("/sys"), &device.sysfs_address()?)
    }

    /// `sysfs` is the folder `/sys`, or a copy of it.
    pub fn of_pci_device(sysfs: &Path, address: &str) -> Option<Self> {
        let id =
            fs::read_to_string(sysfs.join(format!("bus/pci/devices/{address}/numa_node"))).ok()?;
        Self::numbered(sysfs, id.trim().parse().ok()?)
    }

    /// The nodes that have both memory and cores.
    pub fn all(sysfs: &Path) -> Vec<Self> {
        let ids = fs::read_to_string(sysfs.join("devices/system/node/has_memory")).ok();
        // Lists of nodes are written like lists of cores.
        let ids: Vec<_> = ids
            .and_then(|ids| Cpus::parse(&ids))
            .map(|ids| ids.iter().collect())
            .unwrap_or_default();
        ids.into_iter()
            .filter_map(|id| Self::numbered(sysfs, id))
            .filter(|node| node.cpus.count() > 0)
            .collect()
    }

    fn numbered(sysfs: &Path, id: usize) -> Option<Self> {
        let cpus =
            fs::read_to_string(sysfs.join(format!("devices/system/node/node{id}/cpulist"))).ok()?;
        Some(Self { id, cpus: Cpus::parse(&cpus)? })
    }

    /// Asks that the untouched pages of a mapping come from this node while it has any, and says
    /// whether the kernel agreed.
    pub fn prefer_for(&self, mapping: Range<usize>) -> bool {
        const MPOL_PREFERRED: usize = 1;
        let mut mask = [0u64; 16];
        let Some(word) = mask.get_mut(self.id / 64) else { return false };
        *word = 1 << (self.id % 64);
        let bits = 64 * mask.len();
        // SAFETY: a placement policy changes no contents, and the mask has `bits` bits.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                mapping.start,
                mapping.len(),
                MPOL_PREFERRED,
                &mask,
                bits,
                0usize,
            ) == 0
        }
    }
}

/// Gives a mapping the calling thread's memory policy, if it has one, whichever thread faults it in.
pub fn apply_own_policy(mapping: Range<usize>) {
    let (mut mode, mut mask) = (0i32, [0u64; 16]);
    let bits = 64 * mask.len();
    // SAFETY: a placement policy changes no contents, and the mask has `bits` bits.
    unsafe {
        if libc::syscall(libc::SYS_get_mempolicy, &mut mode, &mut mask, bits, 0usize, 0usize) == 0
            && mode != 0
        {
            libc::syscall(
                libc::SYS_mbind,
                mapping.start,
                mapping.len(),
                mode as usize,
                &mask,
                bits,
                0usize,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_comes_from_sysfs_unless_hidden() {
        let sysfs = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("bus/pci/devices/0000:9a:00.0/numa_node", "1\n"),
            ("bus/pci/devices/0000:01:00.0/numa_node", "-1\n"),
            ("devices/system/node/node1/cpulist", "4-5,12\n"),
        ] {
            let path = sysfs.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let node = |address| NumaNode::of_pci_device(sysfs.path(), address);
        assert_eq!(
            node("0000:9a:00.0"),
            Some(NumaNode { id: 1, cpus: [4, 5, 12].into_iter().collect() })
        );
        assert_eq!(node("0000:01:00.0"), None);
        assert_eq!(node("0000:02:00.0"), None);
    }
}
