//! One hook, and the driver function that it replaces.

use std::{
    ffi::CStr,
    sync::atomic::{AtomicUsize, Ordering::*},
};

use busway_cuda::driver::LIBRARY;
use busway_host::hook_guard;
use elf::abi::STT_FUNC;

use crate::loader::{self, Module, Symbols};

pub struct Hook {
    name: &'static CStr,
    /// The addresses are computed by functions, since a constant cannot cast a pointer to an integer.
    address: fn() -> usize,
    /// The entry point for slots that the loader has yet to bind.
    lazy_entry: fn() -> usize,
    /// The driver's function, or zero while the driver is not loaded or lacks it.
    real: AtomicUsize,
    /// A definition in a library that was loaded after a lazy slot was patched, or zero.
    later_definition: AtomicUsize,
    /// The target of lazily bound slots, which is cached at their first call.
    lazy_target: AtomicUsize,
}

impl Hook {
    fn function_in(&self, module: &Module<'_>, symbols: &Symbols<'_>) -> Option<usize> {
        let symbol = symbols.definition(self.name.to_bytes())?;
        (symbol.st_symtype() == STT_FUNC)
            .then(|| module.base.wrapping_add(symbol.st_value as usize))
    }

    /// `name` ends in a NUL.
    pub const fn new(
        name: &'static str,
        address: fn() -> usize,
        lazy_entry: fn() -> usize,
    ) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
        let [real, later_definition, lazy_target] = [const { AtomicUsize::new(0) }; 3];
        Self { name, address, lazy_entry, real, later_definition, lazy_target }
    }

    pub fn name(&self) -> &'static [u8] {
        self.name.to_bytes()
    }

    pub fn attach(&self, driver: &Module<'_>, symbols: &Symbols<'_>) {
        self.real.store(self.function_in(driver, symbols).unwrap_or(0), Release);
    }

    /// Notes if a newly loaded module defines this function too.
    pub fn note_definition(&self, module: &Module<'_>, symbols: &Symbols<'_>) {
        if let Some(function) =
            self.function_in(module, symbols).filter(|&found| found != self.real())
        {
            self.later_definition.store(function, Relaxed);
        }
    }

    pub fn address(&self) -> usize {
        (self.address)()
    }

    pub fn lazy_entry(&self) -> usize {
        (self.lazy_entry)()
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
