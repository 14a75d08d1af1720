//! `dlsym`, through which the CUDA runtime and most frameworks find the driver.

use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_void},
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use busway_cuda::driver;

use super::{hook_for, is_hooked_name, namesakes};
use crate::guard;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The real `dlsym` searches from its caller, whom it knows by the return address. So we pick a
/// function and jump to it, leaving the stack as we found it.
#[cfg_attr(busway_preload, unsafe(export_name = "dlsym"))]
#[unsafe(naked)]
unsafe extern "C" fn export(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "push rax", // Aligns the stack.
        "call {choose}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    )
}

/// Sanitizers call this while they start, so for other names it must call nothing that they hook.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char, caller: usize) -> Dlsym {
    // SAFETY: `name` is a C string, and each byte is read only if the one before was not its end.
    let name = unsafe {
        if name.is_null() || name.read() != b'c' as c_char || name.add(1).read() != b'u' as c_char {
            return next_dlsym();
        }
        CStr::from_ptr(name).to_bytes()
    };
    if driver::is_looking_up() {
        return next_dlsym();
    }
    guard::unnoticed(|| namesakes::give_back_variables(caller));
    let searches_from_caller = || {
        handle == libc::RTLD_NEXT
            || (handle == libc::RTLD_DEFAULT
                && guard::unnoticed(driver::loaded).flatten().is_some())
    };
    if !is_hooked_name(name) || searches_from_caller() { next_dlsym() } else { find_hook }
}

fn cached(place: &AtomicUsize, find: impl FnOnce() -> *mut c_void) -> Dlsym {
    if place.load(Relaxed) == 0 {
        place.store(find() as usize, Relaxed);
    }
    // SAFETY: both callers find a `dlsym`.
    unsafe { mem::transmute::<usize, Dlsym>(place.load(Relaxed)) }
}

fn glibc_dlsym() -> Dlsym {
    static PLACE: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: both strings are C strings. Every x86-64 glibc has this version of `dlsym`.
    cached(&PLACE, || unsafe {
        libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr())
    })
}

/// glibc's, unless another preloaded library, such as a GPU-sharing shim, hooks it after us.
fn next_dlsym() -> Dlsym {
    static PLACE: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the name is a C string.
    cached(&PLACE, || unsafe { find_past_us(c"dlsym".as_ptr()) })
}

/// The address of a symbol in the libraries loaded after this one.
pub fn next_definition(name: &CStr) -> Option<usize> {
    // SAFETY: `name` is a C string.
    let found = unsafe { find_past_us(name.as_ptr()) };
    if found.is_null() {
        // SAFETY: only clears the error that we caused.
        unsafe { libc::dlerror() };
    }
    (!found.is_null()).then_some(found as usize)
}

unsafe fn find_past_us(name: *const c_char) -> *mut c_void {
    // SAFETY: `name` is a C string. `black_box` prevents a tail call, so the search starts from us.
    std::hint::black_box(unsafe { glibc_dlsym()(libc::RTLD_NEXT, name) })
}

unsafe extern "C" fn find_hook(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // First, since it uses the loader too, and `dlerror` must describe the program's look-up.
    let api = guard::unnoticed(driver::loaded).flatten();
    // SAFETY: these are the program's arguments.
    let found = unsafe { next_dlsym()(handle, name) };
    match api {
        Some(api) => hook_for(api, found as usize).map_or(found, |hook| hook as *mut c_void),
        // With no driver in the process, our exports must not pass for one.
        // SAFETY: `name` is a C string.
        None if namesakes::is_in_this_library(found as usize) => unsafe { find_past_us(name) },
        None => found,
    }
}

/// Whether the process runs under AddressSanitizer or one of its kin.
pub fn has_sanitizer() -> bool {
    // SAFETY: the name is a C string, and `dlerror` only clears the error that we caused.
    unsafe {
        let found = glibc_dlsym()(libc::RTLD_DEFAULT, c"__sanitizer_set_report_path".as_ptr());
        libc::dlerror();
        !found.is_null()
    }
}
