//! Every hook, beside the driver function that it replaces.

use std::{
    ffi::CStr,
    sync::atomic::{AtomicUsize, Ordering::*},
};

use busway_cuda::driver::LIBRARY;
use busway_host::hook_guard;
use elf::abi::STT_FUNC;

use super::{batches, contexts, copies, pinning, proc_address, strided};
use crate::loader::{self, Module, Symbols};

pub struct Hook {
    name: &'static CStr,
    /// Gives the hook, and its entry for slots that the loader has yet to bind.
    addresses: fn() -> [usize; 2],
    /// The driver's function, or zero while the driver is not loaded or lacks it.
    real: AtomicUsize,
    /// A definition in a library that was loaded after a lazy slot was patched, or zero.
    later_definition: AtomicUsize,
    /// Where the lazy slots lead, from their first call on.
    lazy_target: AtomicUsize,
}

fn all() -> impl Iterator<Item = &'static Hook> {
    [
        batches::HOOKS,
        contexts::HOOKS,
        copies::HOOKS,
        pinning::HOOKS,
        proc_address::HOOKS,
        strided::HOOKS,
    ]
    .into_iter()
    .flatten()
    .copied()
}

/// Points every hook at the driver's function, and says whether a driver is loaded. Call it before
/// handing out a hook: the program may have unloaded one driver and loaded another.
pub fn attach_to_driver() -> bool {
    let attach = |driver: &Module<'_>| {
        let symbols = driver.symbols()?;
        for hook in all() {
            hook.real.store(hook.function_in(driver, &symbols).unwrap_or(0), Release);
        }
        Some(())
    };
    loader::find_module(|module| module.is_named(LIBRARY).then(|| attach(module)))
        .flatten()
        .is_some()
}

/// Notes which of the driver's functions a newly loaded module defines too.
pub fn note_definitions(module: &Module<'_>, symbols: &Symbols<'_>) {
    for hook in all() {
        if let Some(function) =
            hook.function_in(module, symbols).filter(|&found| found != hook.real())
        {
            hook.later_definition.store(function, Relaxed);
        }
    }
}

impl Hook {
    fn function_in(&self, module: &Module<'_>, symbols: &Symbols<'_>) -> Option<usize> {
        let symbol = symbols.definition(self.name.to_bytes())?;
        (symbol.st_symtype() == STT_FUNC)
            .then(|| module.base.wrapping_add(symbol.st_value as usize))
    }

    /// `name` ends in a NUL.
    pub const fn new(name: &'static str, addresses: fn() -> [usize; 2]) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
        let [real, later_definition, lazy_target] = [const { AtomicUsize::new(0) }; 3];
        Self { name, addresses, real, later_definition, lazy_target }
    }

    pub fn named(name: &[u8]) -> Option<&'static Self> {
        name.starts_with(b"cu").then(|| all().find(|hook| hook.name.to_bytes() == name))?
    }

    /// The hook for one of the driver's exports. A match on the address, unlike one on the name,
    /// guarantees the signature, and leaves other libraries' definitions alone.
    pub fn replacing(function: usize) -> Option<&'static Self> {
        all().find(|hook| function != 0 && hook.real() == function)
    }

    pub fn at(address: usize) -> Option<&'static Self> {
        all().find(|hook| hook.address() == address)
    }

    pub fn address(&self) -> usize {
        (self.addresses)()[0]
    }

    pub fn lazy_entry(&self) -> usize {
        (self.addresses)()[1]
    }

    /// The hook, unless a library that defines this name has since been loaded with `RTLD_GLOBAL`.
    /// The loader decides that at the first call too.
    #[inline]
    pub fn lazy_target(&self) -> usize {
        if self.lazy_target.load(Relaxed) == 0 {
            let later = self.later_definition.load(Relaxed);
            let is_global = later != 0 && hook_guard(|| self.global_address()) == Some(Some(later));
            self.lazy_target.store(if is_global { later } else { self.address() }, Relaxed);
        }
        self.lazy_target.load(Relaxed)
    }

    pub fn global_address(&self) -> Option<usize> {
        loader::find_global(self.name)
    }

    #[inline]
    pub fn real(&self) -> usize {
        self.real.load(Acquire)
    }

    /// Whether a search for this name from `module` is certain to end at the driver: the driver is
    /// in the module's scope, and nothing else defines the name.
    pub fn is_found_from(&self, module: &Module<'_>) -> bool {
        let other_definition = |other: &Module<'_>| {
            other.symbols()?.definition(self.name.to_bytes()).filter(|_| !other.holds(self.real()))
        };
        self.real() != 0
            && loader::find_module(other_definition).is_none()
            && (module.needs(LIBRARY) || self.global_address() == Some(self.real()))
    }
}
