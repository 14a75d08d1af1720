//! Every hook, beside the driver function that it replaces.

use std::{
    ffi::CStr,
    sync::atomic::{AtomicUsize, Ordering::*},
};

use busway_cuda::driver::LIBRARY;
use elf::abi::STT_FUNC;

use super::{batches, contexts, copies, pinning, proc_address, strided};
use crate::loader::{self, Module};

pub struct Hook {
    name: &'static CStr,
    address: fn() -> usize,
    /// The driver's function, or zero while the driver is not loaded or lacks it.
    real: AtomicUsize,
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
            let function = symbols.definition(hook.name.to_bytes());
            let function = function.filter(|symbol| symbol.st_symtype() == STT_FUNC);
            let address = function.map(|symbol| driver.base.wrapping_add(symbol.st_value as usize));
            hook.real.store(address.unwrap_or(0), Release);
        }
        Some(())
    };
    loader::find_module(|module| module.is_named(LIBRARY).then(|| attach(module)))
        .flatten()
        .is_some()
}

impl Hook {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str, address: fn() -> usize) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
        Self { name, address, real: AtomicUsize::new(0) }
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
        (self.address)()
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
            && (module.needs(LIBRARY) || loader::find_global(self.name) == Some(self.real()))
    }
}
