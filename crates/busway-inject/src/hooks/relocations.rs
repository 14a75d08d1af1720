//! Reaches code that is linked directly to the driver, by patching its global offset table (GOT).
//!
//! The loader binds every symbol as it would without us. Only then do the slots that lead to the
//! driver get a hook, each before any of its module's code has run.

use std::{arch::naked_asm, panic, sync::atomic::Ordering::Relaxed};

use elf::abi::{R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT};

use super::table::{self, Hook};
use crate::loader::{self, Module};

/// Every shared library's `_init` calls this profiling stub if it is defined, after relocation and
/// before its constructors. Wrapping `dlopen` would come too late for those, and would make the
/// loader search our run path in place of the caller's.
#[cfg_attr(busway_preload, unsafe(no_mangle))]
#[unsafe(naked)]
unsafe extern "C" fn __gmon_start__() {
    naked_asm!("mov rdi, [rsp]", "jmp {patch}", patch = sym patch_module_at)
}

/// An executable may define `__gmon_start__` itself, or have been linked not to look for it.
pub fn patch_executable() {
    if let Some(address) = loader::find_module(|executable| executable.first_address()) {
        // SAFETY: the loader relocates the executable before it runs any constructor.
        unsafe { patch_module_at(address) };
    }
}

/// # Safety
/// The module that holds `address` must be relocated, and stay loaded during the call.
unsafe extern "C" fn patch_module_at(address: usize) {
    // `guard` calls functions that a sanitizer hooks, and the sanitizer may not have started.
    let _ = panic::catch_unwind(|| {
        // SAFETY: passed on from the caller.
        unsafe { table::attach_to_driver().then(|| patch(&Module::holding(address)?)) }
    });
}

unsafe fn patch(module: &Module<'_>) -> Option<()> {
    let symbols = module.symbols()?;
    for relocation in module.relocations() {
        let kind = relocation.r_type;
        if [R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT].contains(&kind)
            && let Some(named) = symbols.imported_by(&relocation).and_then(Hook::named)
            && let Some(slot) = module.slot(&relocation)
        {
            // Until its first call, a lazily bound slot leads to a stub in its own module.
            let is_unbound = kind == R_X86_64_JUMP_SLOT && module.holds(slot.load(Relaxed));
            let target = match is_unbound && named.is_found_from(module) {
                true => named.real(),
                false => slot.load(Relaxed),
            };
            if let Some(hook) = Hook::replacing(target) {
                // SAFETY: the module is relocated, and the hook has its target's signature.
                unsafe { module.write(slot, hook.address()) };
            }
        }
    }
    Some(())
}
