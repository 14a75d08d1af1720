//! `dlsym`, through which the CUDA runtime and most frameworks find the driver.

use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_void},
};

use busway_cuda::driver;
use busway_host::hook_guard;

use super::{hook::Hook, table};
use crate::loader::{Dlsym, Module, next_dlsym};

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
    // `RTLD_NEXT` comes from another interposer, which expects the function that follows it.
    let may_replace = handle != libc::RTLD_NEXT && !driver::is_looking_up();
    let Some(hook) = table::named(name).filter(|_| may_replace) else { return next_dlsym() };
    if handle != libc::RTLD_DEFAULT {
        return search_and_replace;
    }
    let finds_driver = || {
        // An executable that is not position-independent can give a function an address of its own.
        let is_shadowed = || hook.global_address().is_some_and(|found| found != hook.real());
        // SAFETY: the caller's code is running.
        let from_caller = || unsafe { Module::holding(caller) };
        table::attach_to_driver()
            && !is_shadowed()
            && from_caller().is_some_and(|module| hook.is_found_from(&module))
    };
    if hook_guard(finds_driver) == Some(true) { give_hook } else { next_dlsym() }
}

/// A search in a library's handle gives the same answer whoever asks.
unsafe extern "C" fn search_and_replace(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: these are the program's arguments.
    let found = unsafe { next_dlsym()(handle, name) };
    let has_driver = !found.is_null() && hook_guard(table::attach_to_driver) == Some(true);
    let hook = table::replacing(found as usize).filter(|_| has_driver);
    hook.map_or(found, |hook| hook.address() as *mut c_void)
}

unsafe extern "C" fn give_hook(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: `name` is a C string. A look-up that succeeds clears `dlerror`.
    let name = unsafe {
        libc::dlerror();
        CStr::from_ptr(name).to_bytes()
    };
    let hook = table::named(name).and_then(|named| table::replacing(named.real()));
    hook.map_or(0, Hook::address) as *mut c_void
}
