//! Hooks of `memcpy`, `memmove` and `memset`, for programs that stage copies by themselves.
//!
//! These run everywhere: before constructors, inside the driver, in host callbacks and in signal
//! handlers. So nothing here calls CUDA, allocates or takes a lock.

use std::{
    arch::naked_asm,
    ffi::c_int,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::*},
};

use busway::{
    Workers,
    host::{
        BlockedSignals,
        faults::{Access, check_access},
    },
};
use busway_host::{fork, hook_guard};
use busway_tensors::thresholds::MIN_MEMCPY_LEN;

use crate::{
    loader, pinned,
    stats::{self, RunStats},
    verify,
};

type Memcpy = unsafe extern "C" fn(*mut u8, *const u8, usize) -> *mut u8;
type Memset = unsafe extern "C" fn(*mut u8, c_int, usize) -> *mut u8;

/// This is larger than a worker's piece, whose own `memset` must not be taken over again.
const MIN_FILL: usize = 4 << 20;

/// Calls of this length or more leave the fast path. Zero until the next functions are known.
static SLOW_PATH_FROM: AtomicUsize = AtomicUsize::new(0);
static NEXT_MEMCPY: AtomicUsize = AtomicUsize::new(0);
static NEXT_MEMMOVE: AtomicUsize = AtomicUsize::new(0);
static NEXT_MEMSET: AtomicUsize = AtomicUsize::new(0);

pub fn find_next_functions() {
    let all = [(c"memcpy", &NEXT_MEMCPY), (c"memmove", &NEXT_MEMMOVE), (c"memset", &NEXT_MEMSET)];
    for (name, next) in all {
        let Some(address) = loader::next_definition(name) else { return };
        next.store(address, Release);
    }
    SLOW_PATH_FROM.store(usize::MAX, Release);
}

/// Starts looking at large calls, now that the program has pinned memory. A sanitizer has to see
/// every call, to check it.
pub fn enable_memcpy_hook() {
    let has_sanitizer = || loader::find_global(c"__sanitizer_set_report_path").is_some();
    if SLOW_PATH_FROM.load(Relaxed) > MIN_MEMCPY_LEN && !has_sanitizer() {
        SLOW_PATH_FROM.store(MIN_MEMCPY_LEN, Release);
    }
}

/// Exports `$name`: one comparison and a jump to the next definition. Compiled code could itself be
/// turned into a call to `$name`, and would need relocations that may not have been made yet.
macro_rules! export {
    ($name:ident, $next:ident, $large:path, $early:path) => {
        #[cfg_attr(busway_preload, unsafe(no_mangle))]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            naked_asm!(
                "cmp rdx, [rip + {slow_path_from}]",
                "jae 2f",
                "jmp [rip + {next}]",
                "2:",
                "mov rcx, [rip + {next}]",
                "test rcx, rcx",
                "jz {early}",
                "jmp {large}",
                slow_path_from = sym SLOW_PATH_FROM,
                next = sym $next,
                large = sym $large,
                early = sym $early,
            )
        }
    };
}

export!(memcpy, NEXT_MEMCPY, large_copy, early_move);
export!(memmove, NEXT_MEMMOVE, large_copy, early_move);
export!(memset, NEXT_MEMSET, large_fill, early_fill);

/// `memmove` until the real one is known.
#[unsafe(naked)]
unsafe extern "C" fn early_move() {
    naked_asm!(
        "mov rax, rdi",
        "mov rcx, rdi",
        "sub rcx, rsi",
        "cmp rcx, rdx",
        "jb 2f", // The destination starts inside the source: go backwards.
        "mov rcx, rdx",
        "rep movsb",
        "ret",
        "2:",
        "mov cl, [rsi + rdx - 1]",
        "mov [rdi + rdx - 1], cl",
        "dec rdx",
        "jnz 2b",
        "ret",
    )
}

/// `memset` until the real one is known.
#[unsafe(naked)]
unsafe extern "C" fn early_fill() {
    naked_asm!("mov r8, rdi", "mov eax, esi", "mov rcx, rdx", "rep stosb", "mov rax, r8", "ret")
}

/// Runs `work` if there are workers for it, and says whether it was done. Signals wait meanwhile: a
/// handler that left by `siglongjmp` would leave the workers writing.
fn take_over(workers: Option<&Workers>, work: impl FnOnce(&Workers, &RunStats) -> bool) -> bool {
    workers.filter(|_| !fork::is_child()).is_some_and(|workers| {
        let _blocked = BlockedSignals::on_this_thread();
        hook_guard(|| work(workers, stats::current())) == Some(true)
    })
}

fn span(start: *const u8, len: usize) -> Range<usize> {
    start as usize..(start as usize).saturating_add(len)
}

unsafe extern "C" fn large_copy(to: *mut u8, from: *const u8, len: usize, next: Memcpy) -> *mut u8 {
    let is_candidate = len >= MIN_MEMCPY_LEN && (to as usize).abs_diff(from as usize) >= len;
    let workers = is_candidate.then(|| pinned::workers_for_copy([span(to, len), span(from, len)]));
    // SAFETY: these are the program's arguments to `next`, and `try_copy` gets no overlapping ones.
    unsafe {
        let is_done = take_over(workers.flatten(), |workers, stats| {
            let sides = [(span(to, len), Access::Write), (span(from, len), Access::Read)];
            let copy = || check_access(sides, workers).is_ok() && workers.try_copy(to, from, len);
            stats.host_copies.count_if(len, copy)
                && (!stats.verifies() || verify::host_copy(to, from, len))
        });
        if is_done { to } else { next(to, from, len) }
    }
}

/// JAX, like `std::vector`, zeroes a download's destination first, and so takes all of its page
/// faults on one thread before any copy begins.
unsafe extern "C" fn large_fill(to: *mut u8, byte: c_int, len: usize, next: Memset) -> *mut u8 {
    let is_candidate = len >= MIN_FILL && !pinned::overlaps(&span(to, len));
    let workers = is_candidate.then(|| pinned::workers_for_staging(len));
    // SAFETY: these are the program's arguments to `next`.
    unsafe {
        let is_done = take_over(workers.flatten(), |workers, stats| {
            let is_writable = || check_access([(span(to, len), Access::Write)], workers).is_ok();
            stats
                .host_fills
                .count_if(len, || is_writable() && workers.try_fill_fresh(to, byte as u8, len))
                && (!stats.verifies() || verify::host_fill(to, byte as u8, len))
        });
        if is_done { to } else { next(to, byte, len) }
    }
}
