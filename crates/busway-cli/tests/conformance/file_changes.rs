//! An upload from a pinned file never sends a stale byte, whatever has happened to the file or its mapping.

use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    ptr, slice,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use libc::{MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::{
    files::*,
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(another_file_at_the_same_address, "file_uploads" >= 8, "changed" >= 3),
    rule!(another_offset_at_the_same_address, "file_uploads" >= 2, "changed" >= 1),
    rule!(other_memory_in_the_middle_of_a_file, "file_uploads" = 2, "changed" = 1),
    rule!(a_file_is_replaced_by_name, "file_uploads" >= 2),
    rule!(a_file_is_rewritten, "file_uploads" >= 8, "changed" >= 4),
    rule!(a_write_through_another_mapping, "file_uploads" >= 3).with(SLOW_DMAS),
    rule!(a_write_straight_after_a_run_of_uploads, "file_uploads" >= 30).with(SLOW_DMAS),
    rule!(a_writer_that_was_already_there, "file_uploads" >= 10).with(SLOW_DMAS),
    rule!(a_private_mapping_is_written, "file_uploads" >= 3, "changed" >= 1),
    rule!(a_pinned_file_is_protected, "file_uploads" = 2, "changed" = 1),
    rule!(a_pinned_file_and_a_fork, "file_uploads" = 3, "changed" = 1),
    rule!(a_pinned_file_and_a_contexts_end, "file_uploads" >= 6),
];

const LEN: usize = 4 * MIB;

unsafe fn pinned_file(seed: u64) -> (DataFile, &'static [u8], Target) {
    let (file, target) = (DataFile::new(seed, LEN), Target::new(LEN));
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    (file, mapped, target)
}

unsafe fn another_file_at_the_same_address() {
    let files = [2, 3, 4].map(|seed| DataFile::new(seed, LEN));
    let (_first, mapped, target) = pinned_file(1);
    let address = mapped.as_ptr();
    for (route, file) in files.iter().enumerate() {
        let opened = File::open(&file.path).unwrap();
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        match route {
            0 => _ = map(&opened, 0, LEN, MAP_SHARED, address),
            1 => _ = libc::mremap(file.map().as_ptr() as _, LEN, LEN, flags, address),
            _ => {
                libc::syscall(libc::SYS_munmap, address, LEN);
                let flags = MAP_SHARED | libc::MAP_FIXED;
                libc::syscall(
                    libc::SYS_mmap,
                    address,
                    LEN,
                    PROT_READ,
                    flags,
                    opened.as_raw_fd(),
                    0usize,
                );
            }
        }
        target.check(mapped, &file.bytes);
        target.warm_up(mapped, &file.bytes);
    }
}

unsafe fn another_offset_at_the_same_address() {
    let (file, target) = (DataFile::new(1, 2 * LEN), Target::new(LEN));
    let opened = File::open(&file.path).unwrap();
    let mapped = map(&opened, 0, LEN, MAP_SHARED, ptr::null());
    target.warm_up(mapped, &file.bytes[..LEN]);
    target.check(map(&opened, 4096, LEN, MAP_SHARED, mapped.as_ptr()), &file.bytes[4096..][..LEN]);
}

unsafe fn other_memory_in_the_middle_of_a_file() {
    let (mut file, mapped, target) = pinned_file(1);
    let flags = MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    libc::mmap(mapped[MIB..].as_ptr() as _, 4096, PROT_READ, flags, -1, 0);
    file.bytes[MIB..][..4096].fill(0);
    target.check(mapped, &file.bytes);
}

/// The mapping keeps the old file, so the new one of that name must not be pinned in its place.
unsafe fn a_file_is_replaced_by_name() {
    let (file, other) = (DataFile::new(1, LEN), DataFile::new(2, LEN));
    let (mapped, target) = (file.map(), Target::new(LEN));
    fs::rename(&other.path, &file.path).unwrap();
    target.warm_up(mapped, &file.bytes);
    target.warm_up(file.map(), &other.bytes);
}

unsafe fn a_file_is_rewritten() {
    let (file, mapped, target) = pinned_file(1);
    let aligned = mapped_memory(LEN);
    for route in 0..4 {
        let (writer, mut bytes) = (file.open_for_writing(), noise(10 + route, LEN));
        let modified = writer.metadata().unwrap().modified().unwrap();
        match route {
            0 => writer.write_all_at(&bytes, 0).unwrap(),
            1 => fs::write(&file.path, &bytes).unwrap(),
            2 => {
                // A file system without direct writes gets an ordinary one.
                let direct =
                    File::options().write(true).custom_flags(libc::O_DIRECT).open(&file.path);
                aligned.copy_from_slice(&bytes);
                direct.as_ref().unwrap_or(&writer).write_all_at(aligned, 0).unwrap();
            }
            _ => {
                let hole = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
                assert_eq!(libc::fallocate(writer.as_raw_fd(), hole, 0, LEN as i64), 0);
                bytes.fill(0);
            }
        }
        writer.set_modified(modified).unwrap();
        drop(writer);
        target.check(mapped, &bytes);
        target.warm_up(mapped, &bytes);
    }
}

/// A store to a page that is already dirty changes no time stamp.
unsafe fn a_write_through_another_mapping() {
    let (mut file, target) = (DataFile::new(1, LEN), Target::new(LEN));
    let writer = file.open_for_writing();
    let start =
        libc::mmap(ptr::null_mut(), LEN, PROT_READ | PROT_WRITE, MAP_SHARED, writer.as_raw_fd(), 0);
    drop(writer);
    let (writable, mapped) = (slice::from_raw_parts_mut(start.cast::<u8>(), LEN), file.map());
    writable.copy_from_slice(&file.bytes);
    target.warm_up(mapped, &file.bytes);
    for round in 0..10 {
        (0..8).for_each(|_| target.upload(&mapped[..3 * MIB]));
        target.upload(&mapped[..MIB]);
        writable[MIB - 1] = round;
        assert_holds(target.device, &file.bytes[..MIB], target.stream);
        file.bytes[MIB - 1] = round;
    }
}

/// The driver has read the source when its call returns, so this write comes too late to be uploaded.
unsafe fn write_after_uploads(
    file: &mut DataFile,
    mapped: &[u8],
    target: Target,
    writer: Option<&File>,
) {
    (0..8).for_each(|_| target.upload(&mapped[..3 * MIB]));
    // The driver treats these two lengths differently, and so does busway.
    target.upload(&mapped[..if writer.is_some() { 3 * MIB } else { 2 * MIB }]);
    // The test driver copies from the end, and a GPU from the start.
    let places = [2 * MIB - 1, 0];
    let opened = writer.is_none().then(|| file.open_for_writing());
    for place in places {
        writer
            .or(opened.as_ref())
            .unwrap()
            .write_all_at(&[!file.bytes[place]], place as u64)
            .unwrap();
    }
    assert_holds(target.device, &file.bytes[..2 * MIB], target.stream);
    places.into_iter().for_each(|place| file.bytes[place] ^= !0);
}

unsafe fn a_write_straight_after_a_run_of_uploads() {
    let (mut file, mapped, target) = pinned_file(1);
    for _ in 0..3 {
        write_after_uploads(&mut file, mapped, target, None);
        target.warm_up(mapped, &file.bytes);
    }
    // A writer that will not wait is turned away only during the uploads.
    (0..60).for_each(|_| target.upload(mapped));
    wait_until(|| {
        File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&file.path).is_ok()
    });
}

unsafe fn a_writer_that_was_already_there() {
    let (mut file, mapped, target) = pinned_file(1);
    let writer = file.open_for_writing();
    write_after_uploads(&mut file, mapped, target, Some(&writer));
}

unsafe fn a_private_mapping_is_written() {
    let (mut file, target) = (DataFile::new(1, LEN), Target::new(LEN));
    let mapped = map(&File::open(&file.path).unwrap(), 0, LEN, MAP_PRIVATE, ptr::null());
    target.warm_up(mapped, &file.bytes);
    let start = mapped.as_ptr().cast_mut();
    libc::mprotect(start.cast(), LEN, PROT_READ | PROT_WRITE);
    file.bytes[LEN - 1] ^= 1;
    start.add(LEN - 1).write_volatile(file.bytes[LEN - 1]);
    libc::mprotect(start.cast(), LEN, PROT_READ);
    target.check(&mapped[..3 * MIB], &file.bytes[..3 * MIB]);
    target.warm_up(mapped, &file.bytes);
}

unsafe fn a_pinned_file_is_protected() {
    static FAULTS: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn open_page(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        libc::mprotect(((*info).si_addr() as usize / 4096 * 4096) as _, 4096, PROT_READ);
        FAULTS.fetch_add(1, SeqCst);
    }
    let (file, mapped, target) = pinned_file(1);
    let sa_sigaction = open_page as *const () as usize;
    let action = libc::sigaction { sa_sigaction, sa_flags: libc::SA_SIGINFO, ..std::mem::zeroed() };
    libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
    libc::mprotect(mapped[MIB..].as_ptr() as _, 4096, PROT_NONE);
    target.check(mapped, &file.bytes);
    assert_eq!(FAULTS.load(SeqCst), 1);
}

unsafe fn a_pinned_file_and_a_fork() {
    let (file, mapped, target) = pinned_file(1);
    in_forked_child(|| assert!(mapped == file.bytes));
    target.check(mapped, &file.bytes);
    in_forked_child(|| fs::write(&file.path, noise(2, LEN)).unwrap());
    target.check(mapped, &noise(2, LEN));
}

unsafe fn a_pinned_file_and_a_contexts_end() {
    let (file, mapped, target) = pinned_file(1);
    (0..20).for_each(|_| target.upload(mapped));
    call!(cuDevicePrimaryCtxReset_v2(0)).unwrap();
    assert_eq!(file.mappings(), 1);
    fs::write(&file.path, noise(2, LEN)).unwrap();
    Target::new(LEN).warm_up(mapped, &noise(2, LEN));
    for _ in 0..2 {
        let context = query!(|out| cuCtxCreate_v2(out, 0, 0)).unwrap();
        Target { device: device_memory(LEN), stream: LEGACY }.warm_up(mapped, &noise(2, LEN));
        call!(cuCtxDestroy_v2(context)).unwrap();
    }
}
