//! Workers and huge pages stay out of the program's way.

use std::{
    fs, mem,
    path::{Path, PathBuf},
    ptr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use busway::host::Cpus;

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(workers_block_signals_and_fall_asleep, "uploads" = 1),
    rule!(workers_leave_a_pinned_callers_core, "uploads" = 1),
    rule!(guard_page_handlers_run, "bad-range" = 1, "downloads" = 0, "uploads" = 1),
    rule!(only_whole_fresh_mappings_get_huge_pages, "downloads" = 4),
];

/// The `/proc` folder of each worker, once all have had time to name themselves.
fn workers() -> Vec<PathBuf> {
    let is_worker =
        |task: &PathBuf| fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "busway\n");
    let list = || {
        fs::read_dir("/proc/self/task")
            .unwrap()
            .map(|task| task.unwrap().path())
            .filter(is_worker)
            .collect::<Vec<_>>()
    };
    while under_busway() && list().is_empty() {
        pause();
    }
    list()
}

fn status(task: &Path, field: &str) -> String {
    let status = fs::read_to_string(task.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().to_owned()
}

fn wait_until_asleep(worker: &Path) {
    while !status(worker, "State:").starts_with('S') {
        pause();
    }
}

unsafe fn workers_block_signals_and_fall_asleep() {
    start();
    let mask_before = status(Path::new("/proc/thread-self"), "SigBlk:");
    round_trip(1, LARGE, LEGACY);
    assert_eq!(status(Path::new("/proc/thread-self"), "SigBlk:"), mask_before);
    for worker in workers() {
        wait_until_asleep(&worker);
        let blocked = u64::from_str_radix(&status(&worker, "SigBlk:"), 16).unwrap();
        let open: Vec<_> =
            (1..32).chain(34..=64).filter(|signal| blocked >> (signal - 1) & 1 == 0).collect();
        assert_eq!(open, [libc::SIGBUS, libc::SIGKILL, libc::SIGSEGV, libc::SIGSTOP]);
    }
}

unsafe fn workers_leave_a_pinned_callers_core() {
    let at_start = Cpus::at_start();
    assert!(at_start.iter().take(1).collect::<Cpus>().confine_this_thread());
    start();
    round_trip(1, LARGE, LEGACY);
    let workers = workers();
    assert!(workers.len() < at_start.count());
    for worker in workers {
        wait_until_asleep(&worker);
        let allowed = Cpus::parse(&status(&worker, "Cpus_allowed_list:")).unwrap();
        assert!(allowed.iter().any(|cpu| Some(cpu) != at_start.iter().next()));
        assert!(allowed.intersection(&at_start) == allowed);
    }
}

/// As garbage collectors and checkpointers do: pages open when first touched.
unsafe fn guard_page_handlers_run() {
    static FAULTS: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn open_page(
        _signal: i32,
        info: *mut libc::siginfo_t,
        _context: *mut libc::c_void,
    ) {
        let page = (*info).si_addr() as usize / 4096 * 4096;
        libc::mprotect(page as *mut _, 4096, libc::PROT_READ | libc::PROT_WRITE);
        FAULTS.fetch_add(1, SeqCst);
    }
    start();
    let (device, bytes, guarded) =
        (device_memory(8 * MIB), noise(1, 8 * MIB), mapped_memory(8 * MIB));
    let action = libc::sigaction {
        sa_sigaction: open_page as *const () as usize,
        sa_flags: libc::SA_SIGINFO,
        ..mem::zeroed()
    };
    libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
    upload(device, &bytes, LEGACY).unwrap();
    libc::mprotect(guarded.as_mut_ptr().cast(), guarded.len(), libc::PROT_READ);
    download(guarded, device, LEGACY).unwrap();
    assert!(*guarded == bytes && FAULTS.load(SeqCst) >= 2048);
}

fn has_huge_page_advice(bytes: &[u8]) -> bool {
    let address = bytes[bytes.len() / 2..].as_ptr() as usize;
    let holds_address = |line: &str| {
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some((hex(start)?..hex(end)?).contains(&address))
    };
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = maps.lines().skip_while(|line| holds_address(line) != Some(true));
    lines.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" hg")
}

unsafe fn only_whole_fresh_mappings_get_huge_pages() {
    const LEN: usize = 64 * MIB;
    start();
    let device = device_memory(LEN);
    let is_advised = under_busway() && Path::new("/sys/kernel/mm/transparent_hugepage").exists();
    let mut allocated = vec![0; LEN];
    let (whole, part, touched) = (mapped_memory(LEN), mapped_memory(2 * LEN), mapped_memory(LEN));
    touched.fill(1);
    for (destination, expected) in [
        (&mut allocated[..], is_advised),
        (whole, is_advised),
        (&mut part[..LEN], false),
        (touched, false),
    ] {
        download(destination, device, LEGACY).unwrap();
        assert_eq!(has_huge_page_advice(destination), expected);
    }
    // `mremap` fails on a mapping that advice has split.
    let allocation = (allocated.leak().as_mut_ptr() as usize / 4096 * 4096) as *mut u8;
    for (start, len) in
        [(allocation, LEN + 4096), (whole.as_mut_ptr(), LEN), (part.as_mut_ptr(), 2 * LEN)]
    {
        assert_ne!(
            libc::mremap(start.cast(), len, 2 * len, libc::MREMAP_MAYMOVE),
            libc::MAP_FAILED
        );
    }
}
