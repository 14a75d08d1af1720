//! The probe on the test driver, over a made-up `/sys` and `/proc`.

use std::{fs, os::unix::fs::symlink, path::Path};

use busway_data::{
    Bytes, cases,
    machine::{Counter, Iommu, Load, Machine},
};
use busway_probe::{Plan, Probe, Sizes, probe};
use tempfile::TempDir;

const ROOT_PORT: &str = "sys/devices/pci0000:00/0000:00:01.0";

fn write(root: &Path, path: &str, text: &str) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), format!("{text}\n")).unwrap();
}

/// The test driver's GPU behind a switch with a narrow uplink, on a machine with two NUMA nodes.
fn tree() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let mut dir = "sys/devices/pci0000:00".to_owned();
    for (address, class, width) in [
        ("0000:00:01.0", "0604", 4),
        ("0000:01:00.0", "0604", 4),
        ("0000:02:08.0", "0604", 16),
        ("ffff:00:00.0", "0302", 16),
    ] {
        dir = format!("{dir}/{address}");
        let (class, width) = (format!("0x{class}00"), width.to_string());
        let files = [
            ("class", class.as_str()),
            ("vendor", "0x10de"),
            ("max_link_speed", "32.0 GT/s PCIe"),
            ("current_link_speed", "16 GT/s"),
            ("max_link_width", &width),
            ("current_link_width", &width),
            ("aer_dev_correctable", "RxErr 5\nBadTLP 0\nTOTAL_ERR_COR 5"),
            ("numa_node", "0"),
            ("iommu_group/type", "DMA-FQ"),
        ];
        files.iter().for_each(|(name, text)| write(root.path(), &format!("{dir}/{name}"), text));
    }
    fs::create_dir_all(root.path().join("sys/bus/pci/devices")).unwrap();
    symlink(root.path().join(dir), root.path().join("sys/bus/pci/devices/ffff:00:00.0")).unwrap();
    for (path, text) in [
        ("sys/devices/system/node/has_memory", "0,999"),
        ("sys/devices/system/node/node0/cpulist", "0-511"),
        ("sys/devices/system/node/node999/cpulist", "512-1023"),
        ("proc/cpuinfo", "model name\t: Some CPU\nflags\t\t: fpu sse2"),
        ("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2"),
        ("proc/self/cgroup", "0::/job/step"),
        ("sys/fs/cgroup/job/memory.max", "8589934592"),
        ("sys/fs/cgroup/job/step/memory.max", "max"),
    ] {
        write(root.path(), path, text);
    }
    root
}

fn probed(root: &Path, cases: &[&'static str], progress: &dyn Fn(usize, usize, &str)) -> Machine {
    test_support::load_driver();
    let plan = Plan { cases: cases.to_vec(), sizes: Sizes::One(Bytes(1 << 20)) };
    probe(&Probe { gpus: &[0], plan, loads_busy: false, root, progress }).unwrap()
}

#[test]
fn the_path_and_the_platform_are_read_without_load() {
    let machine = probed(tree().path(), &[], &|_, _, _| panic!("a case ran"));
    let gpu = &machine.gpus[0];
    let ports: Vec<_> = gpu
        .path
        .iter()
        .map(|port| {
            format!("{} {} {}", port.is_root, port.capability.unwrap(), port.state.unwrap())
        })
        .collect();
    assert_eq!(
        ports,
        [
            "true Gen5 x4 Gen4 x4",
            "false Gen5 x4 Gen4 x4",
            "false Gen5 x16 Gen4 x16",
            "false Gen5 x16 Gen4 x16"
        ]
    );
    assert_eq!(
        (gpu.load, gpu.numa_node, gpu.iommu),
        (Load::Idle, Some(0), Some(Iommu::Translating))
    );
    let host = &machine.host;
    assert_eq!(
        (host.is_wsl2, host.is_virtual, host.numa_nodes, host.memory_limit),
        (true, false, Some(2), Some(Bytes(8 << 30)))
    );
}

#[test]
fn errors_that_rise_under_load_are_told_from_old_ones() {
    let root = tree();
    let add_errors = |_, _, _: &str| {
        write(root.path(), &format!("{ROOT_PORT}/aer_dev_correctable"), "TOTAL_ERR_COR 45")
    };
    let gpu = probed(root.path(), &[cases::UP_PINNED], &add_errors).gpus.remove(0);
    assert_eq!(gpu.load, Load::Probed);
    assert_eq!(gpu.path[0].corrected_errors, Some(Counter { total: 45, rise: 40 }));
    assert_eq!(gpu.path[3].corrected_errors, Some(Counter { total: 5, rise: 0 }));
}

#[test]
fn each_numa_node_is_measured_or_says_why_not() {
    let machine = probed(tree().path(), &[cases::NUMA_UP], &|_, _, _| ());
    // Node 999 exists only in the tree, and a sandbox may refuse node 0 too.
    let measured = machine.measurements.iter().map(|result| result.key.node);
    let refused: Vec<_> = machine
        .failures
        .iter()
        .filter(|failure| failure.reason.contains("may not place"))
        .map(|failure| failure.key.node)
        .collect();
    assert_eq!(measured.chain(refused.iter().copied()).collect::<Vec<_>>(), [Some(0), Some(999)]);
    assert!(refused.contains(&Some(999)));
}
