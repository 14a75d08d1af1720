//! Pinned files beside locks, shared memory and forks, and under other users, file systems and kernels.

use std::{
    fs::{self, File},
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::PermissionsExt,
    },
    ptr, slice, thread,
    time::Duration,
};

use crate::{
    files::*,
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(a_locked_file_keeps_its_lock, "file_uploads" = 2),
    rule!(windows_of_a_locked_file_leak_no_descriptors, "file_uploads" >= 10),
    rule!(a_child_inherits_no_descriptor, "file_uploads" = 2),
    rule!(the_program_reuses_a_descriptors_number, "file_uploads" >= 2),
    rule!(a_memfd_is_reused_at_once, "file_uploads" >= 10).with(SLOW_DMAS).only_if(can_mount),
    rule!(another_users_file, "file_uploads" = 2, "unreachable" >= 1).only_if(can_mount),
    rule!(a_file_is_copied_up_on_an_overlay, "file-system" >= 1, "pinned_mib" = 0)
        .only_if(can_mount),
    rule!(
        a_pinned_file_without_the_maps_query,
        "file_uploads" >= 2,
        "old-kernel" = 1,
        "changed" >= 1
    ),
];

unsafe fn windows_of_a_locked_file_leak_no_descriptors() {
    let (file, target) = (DataFile::new(1, 3 * MIB), Target::new(2 * MIB));
    let held = File::open(&file.path).unwrap();
    let lock = libc::flock { l_type: libc::F_RDLCK as _, ..std::mem::zeroed() };
    assert_eq!(libc::fcntl(held.as_raw_fd(), libc::F_SETLK, &lock), 0);
    settle();
    for offset in (0..20).map(|index| index * 4096) {
        let mapped = map(&held, offset, 2 * MIB, libc::MAP_SHARED, ptr::null());
        for _ in 0..3 {
            target.check(mapped, &file.bytes[offset..][..2 * MIB]);
            thread::sleep(Duration::from_millis(10));
        }
        libc::munmap(mapped.as_ptr() as _, mapped.len());
    }
    assert!(file.descriptors().len() < 10);
}

/// Its copy would keep a lease after this process has ended.
unsafe fn a_child_inherits_no_descriptor() {
    let file = DataFile::new(1, LARGE);
    Target::new(LARGE).warm_up(file.map(), &file.bytes);
    assert_eq!(file.descriptors().len(), usize::from(under_busway()));
    in_forked_child(|| assert!(file.descriptors().is_empty()));
}

unsafe fn the_program_reuses_a_descriptors_number() {
    let (file, target) = (DataFile::new(1, LARGE), Target::new(LARGE));
    let (mapped, other) = (file.map(), File::open("/dev/zero").unwrap());
    target.warm_up(mapped, &file.bytes);
    let numbers = file.descriptors();
    numbers.iter().for_each(|&number| _ = libc::dup2(other.as_raw_fd(), number));
    fs::write(&file.path, noise(2, LARGE)).unwrap();
    target.check(mapped, &noise(2, LARGE));
    wait_until(|| file.mappings() == 1);
    pause();
    assert!(numbers.iter().all(|&number| libc::fcntl(number, libc::F_GETFD) >= 0));
}

/// A lease on it would be granted, though it has a writer.
unsafe fn a_memfd_is_reused_at_once() {
    const LEN: usize = 3 * MIB;
    let (file, target) =
        (File::from_raw_fd(libc::memfd_create(c"frames".as_ptr(), 0)), Target::new(LEN));
    file.set_len(LEN as u64).unwrap();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let start = libc::mmap(ptr::null_mut(), LEN, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
    let (writable, mapped) = (
        slice::from_raw_parts_mut(start.cast(), LEN),
        map(&file, 0, LEN, libc::MAP_SHARED, ptr::null()),
    );
    let mut expected = noise(1, LEN);
    writable.copy_from_slice(&expected);
    target.warm_up(mapped, &expected);
    for round in 0..5 {
        (0..6).for_each(|_| target.upload(mapped));
        writable[LEN - 1] = round;
        assert_holds(target.device, &expected, target.stream);
        expected[LEN - 1] = round;
    }
}

/// Such a user finds a mapping's file by its path, which can lead to another file.
unsafe fn another_users_file() {
    let files = [1, 2, 3].map(|seed| DataFile::new(seed, LARGE));
    files.iter().for_each(|file| {
        fs::set_permissions(&file.path, PermissionsExt::from_mode(0o644)).unwrap()
    });
    let [plain, hidden] = [files[0].map(), files[1].map()];
    mount_privately(&files[2].path, &files[1].path, None);
    let target = Target::new(LARGE);
    assert_eq!(libc::seteuid(65534), 0);
    libc::prctl(libc::PR_SET_DUMPABLE, 1usize);
    target.warm_up(plain, &files[0].bytes);
    target.warm_up(hidden, &files[1].bytes);
    assert_eq!(libc::seteuid(0), 0);
    let hidden = std::ffi::CString::new(files[1].path.to_str().unwrap()).unwrap();
    libc::umount2(hidden.as_ptr(), libc::MNT_DETACH);
}

/// The mapping keeps the lower layer's bytes, while its path and inode number lead to the upper layer's.
unsafe fn a_file_is_copied_up_on_an_overlay() {
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let [lower, upper, work, merged] =
        ["lower", "upper", "work", "merged"].map(|name| root.path().join(name));
    [&lower, &upper, &work, &merged].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    fs::write(lower.join("file"), noise(1, LARGE)).unwrap();
    let options = format!(
        "lowerdir={},upperdir={},workdir={}",
        lower.display(),
        upper.display(),
        work.display()
    );
    mount_privately("overlay".as_ref(), &merged, Some(&options));
    let mapped =
        map(&File::open(merged.join("file")).unwrap(), 0, LARGE, libc::MAP_SHARED, ptr::null());
    fs::write(merged.join("file"), noise(2, LARGE)).unwrap();
    Target::new(LARGE).warm_up(mapped, &noise(1, LARGE));
    let merged = std::ffi::CString::new(merged.to_str().unwrap()).unwrap();
    libc::umount2(merged.as_ptr(), libc::MNT_DETACH);
}

/// Closing any descriptor of a file would drop the process's record locks on it.
unsafe fn a_locked_file_keeps_its_lock() {
    let (file, target) = (DataFile::new(1, LARGE), Target::new(LARGE));
    let held = File::open(&file.path).unwrap();
    let mapped = map(&held, 0, LARGE, libc::MAP_SHARED, ptr::null());
    target.warm_up(mapped, &file.bytes);
    let lock = |kind| libc::flock { l_type: kind as _, ..std::mem::zeroed() };
    assert_eq!(libc::fcntl(held.as_raw_fd(), libc::F_SETLK, &lock(libc::F_RDLCK)), 0);
    libc::munmap(mapped.as_ptr() as _, LARGE);
    wait_until(|| file.mappings() == 0);
    pause();
    let mut found = lock(libc::F_WRLCK);
    assert_eq!(libc::fcntl(held.as_raw_fd(), libc::F_OFD_GETLK, &mut found), 0);
    assert_eq!(found.l_type, libc::F_RDLCK as i16);
}

/// As before Linux 6.11.
unsafe fn a_pinned_file_without_the_maps_query() {
    refuse_maps_queries();
    // These come first in the maps, and make their text long.
    for index in 0..100 {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        libc::mmap(((1usize << 30) + index * 8192) as _, 4096, libc::PROT_READ, flags, -1, 0);
    }
    let (file, target) = (DataFile::new(1, 25 * MIB), Target::new(24 * MIB));
    let opened = File::open(&file.path).unwrap();
    let mapped = map(&opened, 0, 24 * MIB, libc::MAP_SHARED, ptr::null());
    for _ in 0..2 {
        target.warm_up(mapped, &file.bytes[..24 * MIB]);
    }
    target.check(&mapped[..MIB / 4], &file.bytes[..MIB / 4]);
    target
        .check(map(&opened, MIB, 24 * MIB, libc::MAP_SHARED, mapped.as_ptr()), &file.bytes[MIB..]);
}

unsafe fn refuse_maps_queries() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    const PROCMAP_QUERY: u32 = 0xC068_6611;
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 3, libc::SYS_ioctl as u32),
        step(BPF_LD | BPF_W | BPF_ABS, 0, 24),
        step(BPF_JMP | BPF_JEQ, 1, PROCMAP_QUERY),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOTTY as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
}
