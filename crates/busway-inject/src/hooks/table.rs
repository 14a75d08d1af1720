//! Every hook, found by name or by address.

use std::sync::atomic::{AtomicU64, Ordering::*};

use busway_cuda::driver::LIBRARY;

use super::{
    attributed, batches, contexts, copies, device_memory, hook::Hook, pinning, proc_address,
    streams, strided,
};
use crate::loader::{self, Module};

pub fn all() -> impl Iterator<Item = &'static Hook> {
    [
        attributed::HOOKS,
        batches::HOOKS,
        contexts::HOOKS,
        copies::HOOKS,
        device_memory::HOOKS,
        pinning::HOOKS,
        proc_address::HOOKS,
        streams::HOOKS,
        strided::HOOKS,
    ]
    .into_iter()
    .flatten()
    .copied()
}

/// Points every hook at the driver's function, and says whether a driver is loaded. Call it before
/// handing out a hook: the program may have unloaded one driver and loaded another.
pub fn attach_to_driver() -> bool {
    /// The last search's answer is in bit 0, and the count of loads and unloads then is in the others.
    static LAST_SEARCH: AtomicU64 = AtomicU64::new(0);
    let mut changes = 0;
    let visit = |module: &Module<'_>| {
        changes = module.list_changes;
        match LAST_SEARCH.load(Acquire) {
            last if last >> 1 == changes => Some(last & 1 == 1),
            _ => module.is_named(LIBRARY).then(|| {
                let attach = |symbols| all().for_each(|hook| hook.attach(module, &symbols));
                module.symbols().map(attach).is_some()
            }),
        }
    };
    let is_loaded = loader::find_module(visit) == Some(true);
    LAST_SEARCH.store(changes << 1 | u64::from(is_loaded), Release);
    is_loaded
}

pub fn named(name: &[u8]) -> Option<&'static Hook> {
    name.starts_with(b"cu").then(|| all().find(|hook| hook.name() == name))?
}

/// The hook for one of the driver's exports. A match on the address, unlike one on the name,
/// guarantees the signature, and leaves other libraries' definitions alone.
pub fn replacing(function: usize) -> Option<&'static Hook> {
    all().find(|hook| function != 0 && hook.real() == function)
}

pub fn at(address: usize) -> Option<&'static Hook> {
    all().find(|hook| hook.address() == address)
}
