//! Describes the host: its CPU, kernel, memory limits and container.

use std::{env, fs, path::Path};

use busway::host::{self, Cpus, NumaNode};
use busway_data::{Bytes, machine::Host};
use rustix::process::{Resource, getrlimit};

/// `root` is `/`, or a copy of the parts of it that are read.
pub fn describe(root: &Path) -> Host {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let cpuinfo = read("proc/cpuinfo");
    let kernel = Some(read("proc/sys/kernel/osrelease").trim().to_owned())
        .filter(|kernel| !kernel.is_empty());
    Host {
        cpu: field(&cpuinfo, "model name").map(str::to_owned),
        cores: Cpus::parse(&read("sys/devices/system/cpu/online"))
            .map(|cpus| cpus.count())
            .filter(|&count| count > 0),
        usable_cores: Some(host::fair_share()),
        numa_nodes: Some(NumaNode::all(&root.join("sys")).len().max(1)),
        is_virtual: field(&cpuinfo, "flags")
            .is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor")),
        is_wsl2: kernel.as_ref().is_some_and(|kernel| kernel.to_lowercase().contains("microsoft")),
        is_container: [".dockerenv", "run/.containerenv", ".singularity.d"]
            .iter()
            .any(|mark| root.join(mark).exists())
            || env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
        memory_limit: memory_limit(root),
        lock_limit: getrlimit(Resource::Memlock).current.map(Bytes),
        kernel,
        ..Host::default()
    }
}

/// Bytes of memory that this process could still take.
pub fn available_memory(root: &Path) -> usize {
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let kib = field(&meminfo, "MemAvailable")
        .and_then(|value| value.strip_suffix(" kB")?.parse::<u64>().ok());
    let limits = [kib.map(|kib| kib << 10), memory_limit(root).map(|limit| limit.0)];
    limits.into_iter().flatten().min().map_or(usize::MAX, |bytes| bytes as usize)
}

/// The tightest limit on this process's cgroup or one above it, in either version of cgroups.
fn memory_limit(root: &Path) -> Option<Bytes> {
    /// Version 1 writes "no limit" as a huge number.
    const UNLIMITED: u64 = 1 << 60;
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let file = [("", "memory.max"), ("memory", "memory.limit_in_bytes")]
            .into_iter()
            .find(|kind| kind.0 == controllers)?
            .1;
        let read = |group: &Path| {
            fs::read_to_string(root.join("sys/fs/cgroup").join(controllers).join(group).join(file))
                .ok()
        };
        Path::new(group)
            .ancestors()
            .filter_map(|group| read(group)?.trim().parse::<u64>().ok())
            .min()
    };
    groups.lines().filter_map(limit_of).min().filter(|&limit| limit < UNLIMITED).map(Bytes)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|pair| pair.0.trim() == name)
        .map(|pair| pair.1.trim())
}
