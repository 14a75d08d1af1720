//! Reaches code that is linked directly to the driver, by patching its global offset table (GOT).
//!
//! The loader binds every symbol as it would without us. Only then do the slots that lead to the
//! driver get a hook, each before any of its module's code has run.

use std::{
    arch::naked_asm,
    panic,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use elf::abi::{R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT};

use super::{hook::Hook, table};
use crate::loader::{self, Module, Symbols};

/// Every shared library's `_init` calls this profiling stub if it is defined, after relocation and
/// before its constructors. Wrapping `dlopen` would come too late for those, and would make the
/// loader search our run path in place of the caller's.
#[cfg_attr(busway_preload, unsafe(no_mangle))]
#[unsafe(naked)]
unsafe extern "C" fn __gmon_start__() {
    naked_asm!("mov rdi, [rsp]", "jmp {patch}", patch = sym patch_module_at)
}

/// Patches what is loaded at start-up, since a module may define `__gmon_start__` itself, as with `-pg`,
/// or may have been linked not to look for it.
pub fn patch_at_load() {
    // Once the C library has started, another thread may be relocating a library.
    // SAFETY: only the pointer is read.
    let is_first_constructor = unsafe { (&raw const libc::environ).read() }.is_null();
    let count = if is_first_constructor && table::attach_to_driver() { usize::MAX } else { 1 };
    let nth_module = |index: usize| {
        let mut indexes = 0..;
        loader::find_module(|module| {
            (indexes.next() == Some(index)).then(|| module.first_address())
        })?
    };
    for address in (0..count).map_while(nth_module) {
        // SAFETY: the loader relocates these modules before it runs any constructor, and never unloads them.
        unsafe { patch_module_at(address) };
    }
}

/// # Safety
/// The module that holds `address` must be relocated, and stay loaded during the call.
unsafe extern "C" fn patch_module_at(address: usize) {
    // `hook_guard` calls functions that a sanitizer hooks, and the sanitizer may not have started.
    let _ = panic::catch_unwind(|| {
        // SAFETY: passed on from the caller.
        unsafe { table::attach_to_driver().then(|| patch(&Module::holding(address)?)) }
    });
}

unsafe fn patch(module: &Module<'_>) -> Option<()> {
    let symbols = module.symbols()?;
    table::all().for_each(|hook| hook.note_definition(module, &symbols));
    let mut has_hook_address = false;
    for Import { named, slot, is_call, is_unbound } in imports(module, &symbols, table::named) {
        let replacement = match is_unbound {
            true => named.is_found_from(module).then(|| named.lazy_entry()),
            false => table::replacing(slot.load(Relaxed)).map(Hook::address),
        };
        if let Some(hook) = replacement {
            // SAFETY: the module is relocated, and the hook has its target's signature.
            unsafe { module.write(slot, hook) };
            has_hook_address |= !is_call;
        }
    }
    // With `RTLD_DEEPBIND`, `dlsym` and `dladdr` bind to glibc's, which do not know our hooks.
    let lookup = |name: &[u8]| {
        let name =
            [c"dlsym", c"dladdr", c"dladdr1"].into_iter().find(|known| known.to_bytes() == name);
        // An executable's global address for a function may be its own stub, which uses the slot.
        loader::find_global(name?).filter(|&global| !module.holds(global))
    };
    if has_hook_address {
        for Import { named, slot, .. } in imports(module, &symbols, lookup) {
            // SAFETY: the module is relocated, and this is what the name means to other modules.
            unsafe { module.write(slot, named) };
        }
    }
    Some(())
}

/// A slot that holds the address of another module's symbol.
struct Import<'a, T> {
    named: T,
    slot: &'a AtomicUsize,
    /// The module only calls through it, and never sees the address.
    is_call: bool,
    is_unbound: bool,
}

/// The module's imports whose names `select` accepts.
fn imports<'a, T>(
    module: &Module<'a>,
    symbols: &Symbols<'a>,
    select: impl Fn(&[u8]) -> Option<T>,
) -> impl Iterator<Item = Import<'a, T>> {
    let kinds = [R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT];
    module.relocations().filter_map(move |relocation| {
        let holds_address = kinds.contains(&relocation.r_type) && relocation.r_addend == 0;
        let named = select(holds_address.then(|| symbols.imported_by(&relocation))??)?;
        let (slot, is_call) = (module.slot(&relocation)?, relocation.r_type == R_X86_64_JUMP_SLOT);
        // Until its first call, a lazily bound slot leads to a stub in its own module.
        let is_unbound = is_call && module.holds(slot.load(Relaxed));
        Some(Import { named, slot, is_call, is_unbound })
    })
}
