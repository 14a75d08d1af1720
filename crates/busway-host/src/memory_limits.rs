//! How much memory is left, on the machine and in each of this process's cgroups.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{KIB, pages::PAGE};

/// The machine's memory, or a cgroup's. All values are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryLimit {
    pub total: usize,
    /// Free memory and page cache. The kernel counts pinned page cache too, which it cannot reclaim.
    pub available: usize,
    /// The most page cache that any processes can have pinned.
    pinned_cache: usize,
}

/// The names of a cgroup's files and statistics.
struct CgroupVersion {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    cache: [&'static str; 2],
    mapped: &'static str,
    /// Shared memory counts as mapped, but is not available in the first place.
    shared: &'static str,
}

const V1: CgroupVersion = CgroupVersion {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
    mapped: "total_mapped_file",
    shared: "total_shmem",
};

const V2: CgroupVersion = CgroupVersion {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
    mapped: "file_mapped",
    shared: "shmem",
};

impl MemoryLimit {
    /// Every limit on this process, or `None` if one cannot be read.
    pub fn all() -> Option<Vec<Self>> {
        Self::all_under(Path::new("/"))
    }

    /// What could still be allocated, when this process has pinned `own` bytes of page cache.
    pub fn headroom(&self, own: usize) -> usize {
        self.available.saturating_sub(self.pinned_cache.max(own))
    }

    fn all_under(root: &Path) -> Option<Vec<Self>> {
        let read = |path: &str| fs::read_to_string(root.join(path)).ok();
        let (memory, events) = (read("proc/meminfo")?, read("proc/vmstat").unwrap_or_default());
        let pages = |name| field(&events, name).unwrap_or(0);
        // The kernel counts all pins together, so any mapped page of a file may be one of them.
        let pinned = pages("nr_foll_pin_acquired").saturating_sub(pages("nr_foll_pin_released"));
        let pinned = pinned.saturating_mul(PAGE);
        let bytes = |name| Some(field(&memory, name)? * KIB);
        let machine = Self {
            total: bytes("MemTotal:")?,
            available: bytes("MemAvailable:")?,
            pinned_cache: pinned
                .min(bytes("Mapped:")?.saturating_sub(bytes("Shmem:").unwrap_or(0))),
        };
        let mut limits = vec![machine];
        for (version, folder) in cgroups(root, &read("proc/self/cgroup").unwrap_or_default()) {
            let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
            let number = |name: &str| read(name)?.trim().parse::<usize>().ok();
            let limit = version.limits.iter().filter_map(|name| number(name)).min();
            let Some(total) = limit.filter(|&limit| limit < machine.total) else { continue };
            let statistics = read("memory.stat")?;
            let [active, inactive] = version.cache.map(|name| field(&statistics, name));
            limits.push(Self {
                total,
                available: (total + active? + inactive?).saturating_sub(number(version.usage)?),
                pinned_cache: pinned.min(
                    field(&statistics, version.mapped)?
                        .saturating_sub(field(&statistics, version.shared).unwrap_or(0)),
                ),
            });
        }
        Some(limits)
    }
}

/// The folders of the memory cgroup in `/proc/self/cgroup` and of its ancestors. In a container, only
/// the topmost may exist.
fn cgroups(root: &Path, list: &str) -> Vec<(&'static CgroupVersion, PathBuf)> {
    let folders = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let version = match controllers {
            "" => &V2,
            _ => controllers.split(',').any(|name| name == "memory").then_some(&V1)?,
        };
        let folder = |path: &Path| (version, root.join(version.mount).join(path));
        Some(Vec::from_iter(Path::new(path).ancestors().map(folder)))
    };
    list.lines().filter_map(folders).flatten().collect()
}

/// The number after `name`, in lines of names and numbers.
fn field(text: &str, name: &str) -> Option<usize> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    rest.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: &str =
        "MemTotal:  1000 kB\nMemAvailable:  800 kB\nMapped:  400 kB\nShmem: 300 kB\n";

    /// Each limit's total, and its headroom with `own` bytes pinned.
    fn limits(files: &[(&str, &str)], own: usize) -> Option<Vec<[usize; 2]>> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", MEMINFO)].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limits = MemoryLimit::all_under(root.path())?;
        Some(limits.iter().map(|limit| [limit.total, limit.headroom(own)]).collect())
    }

    #[test]
    fn pinned_page_cache_is_not_headroom() {
        let headroom = |vmstat, own| limits(&[("proc/vmstat", vmstat)], own).unwrap()[0][1] / KIB;
        assert_eq!(headroom("", 0), 800);
        assert_eq!(headroom("", 300 * KIB), 500);
        assert_eq!(headroom("nr_foll_pin_acquired 30\nnr_foll_pin_released 20\n", 0), 760);
        assert_eq!(headroom("nr_foll_pin_acquired 900\nnr_foll_pin_released 0\n", 0), 700);
    }

    #[test]
    fn a_parents_limit_counts_in_version_2() {
        let mut files = vec![
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("sys/fs/cgroup/a/memory.max", "900\n"),
            ("sys/fs/cgroup/a/memory.high", "700\n"),
            ("sys/fs/cgroup/a/memory.current", "650\n"),
            ("sys/fs/cgroup/a/memory.stat", "file_mapped 9\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(limits(&files, 50).unwrap()[1..], [[700, 300]]);
        files.pop();
        assert_eq!(limits(&files, 50), None);
    }

    #[test]
    fn a_container_sees_its_version_1_limit_at_the_top() {
        let statistics = "total_mapped_file 0\ntotal_inactive_file 30\ntotal_active_file 20\n";
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/\n"),
            ("sys/fs/cgroup/memory/docker/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "400\n"),
            ("sys/fs/cgroup/memory/memory.stat", statistics),
        ];
        assert_eq!(limits(&files, 0).unwrap()[1..], [[500, 150]]);
    }
}
