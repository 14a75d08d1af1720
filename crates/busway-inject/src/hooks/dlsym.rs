//! `dlsym`, through which the CUDA runtime and most frameworks find the driver.

use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_void},
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use busway_cuda::driver;

use super::{hook_for, is_hooked_name};
use crate::guard;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The real `dlsym` searches from its caller, whom it knows by the return address. So we pick a
/// function and jump to it, leaving the stack as we found it.
#[cfg_attr(busway_preload, unsafe(export_name = "dlsym"))]
#[unsafe(naked)]
unsafe extern "C" fn export(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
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
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: `name` is a C string, and each byte is read only if the one before was not its end.
    let is_ours = unsafe {
        !name.is_null()
            && name.read() == b'c' as c_char
            && name.add(1).read() == b'u' as c_char
            && is_hooked_name(CStr::from_ptr(name).to_bytes())
    };
    let searches_from_caller = || {
        handle == libc::RTLD_NEXT
            || (handle == libc::RTLD_DEFAULT
                && guard::unnoticed(driver::loaded).flatten().is_some())
    };
    if !is_ours || driver::is_looking_up() || searches_from_caller() { real() } else { find_hook }
}

fn real() -> Dlsym {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    if REAL.load(Relaxed) == 0 {
        // SAFETY: both strings are C strings. Every x86-64 glibc has this version of `dlsym`.
        let found =
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) };
        REAL.store(found as usize, Relaxed);
    }
    // SAFETY: it is `dlsym`.
    unsafe { mem::transmute::<usize, Dlsym>(REAL.load(Relaxed)) }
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
    std::hint::black_box(unsafe { real()(libc::RTLD_NEXT, name) })
}

unsafe extern "C" fn find_hook(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // First, since it uses the loader too, and `dlerror` must describe the program's look-up.
    let api = guard::unnoticed(driver::loaded).flatten();
    // SAFETY: these are the program's arguments.
    let found = unsafe { real()(handle, name) };
    match api {
        Some(api) => hook_for(api, found as usize).map_or(found, |hook| hook as *mut c_void),
        // With no driver in the process, our exports must not pass for one.
        // SAFETY: `name` is a C string.
        None if is_in_this_library(found) => unsafe { find_past_us(name) },
        None => found,
    }
}

fn is_in_this_library(address: *const c_void) -> bool {
    let library_of = |address| {
        // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` only looks the address up.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        }
    };
    library_of(address) == library_of(real as *const c_void)
}
