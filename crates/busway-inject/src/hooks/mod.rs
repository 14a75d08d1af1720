//! The functions that stand in for the driver's and the C library's.

/// Defines hooks of driver functions. In each body, the name in brackets calls the driver's own
/// function with the hook's arguments.
///
/// For each there is a module with the `hook`, which look-ups are given, and the exported symbol,
/// which directly linked programs call. `hook_for` maps the driver's functions to the hooks.
macro_rules! driver_hooks {
    ($(fn $name:ident $arguments:tt [$forward:ident] $body:block)*) => {
        $(driver_hooks!(@one $name $arguments $forward $body);)*

        pub const NAMES: &[&str] = &[$(stringify!($name)),*];

        pub fn hook_for(api: &busway_cuda::sys::Api, function: usize) -> Option<usize> {
            $(if let Some(real) = api.$name && real as usize == function {
                // The array makes the compiler check the hook's signature against the driver's.
                return Some([real, $name::hook][1] as usize);
            })*
            None
        }
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(,)?) $forward:ident $body:block) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        mod $name {
            use super::*;

            pub unsafe extern "C" fn hook($($argument: $type),*) -> CUresult {
                let Ok(Some(real)) = busway_cuda::driver::load().map(|api| api.$name) else {
                    return CUresult::CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND;
                };
                // SAFETY: these are the program's own arguments to this very function.
                let $forward = || unsafe { real($($argument),*) };
                $body
            }

            driver_hooks!(@export $name ($($argument: $type),*));
        }
    };
    // Programs probe for this one with weak references, and loaders define their own.
    (@export cuInit $arguments:tt) => {};
    (@export $name:ident ($($argument:ident: $type:ty),*)) => {
        #[cfg_attr(busway_preload, unsafe(export_name = stringify!($name)))]
        unsafe extern "C" fn export($($argument: $type),*) -> CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            static TARGET: crate::hooks::lookup::ExportTarget = crate::hooks::lookup::ExportTarget::new();
            let target = TARGET.get(concat!(stringify!($name), "\0"), hook as Function as usize);
            // SAFETY: the target is our hook or another definition of the same symbol.
            unsafe { std::mem::transmute::<usize, Function>(target)($($argument),*) }
        }
    };
}

mod batches;
mod contexts;
mod copies;
mod dlsym;
mod lookup;
pub mod memory;
mod namesakes;
mod pinning;
mod strided;

use busway_cuda::{
    StreamRef,
    sys::{Api, CUstream},
};

const NAMES: [&[&str]; 6] =
    [batches::NAMES, contexts::NAMES, copies::NAMES, lookup::NAMES, pinning::NAMES, strided::NAMES];

fn is_hooked_name(name: &[u8]) -> bool {
    NAMES.iter().copied().flatten().any(|hooked| hooked.as_bytes() == name)
}

/// Our hook for one of the driver's exports. Matching on the address, never the name, is what
/// guarantees the signature.
fn hook_for(api: &Api, function: usize) -> Option<usize> {
    [
        batches::hook_for,
        contexts::hook_for,
        copies::hook_for,
        lookup::hook_for,
        pinning::hook_for,
        strided::hook_for,
    ]
    .iter()
    .find_map(|find| find(api, function))
}

/// What a function's `stream` argument means, where null stands for the `default` stream.
fn stream_or(stream: CUstream, default: StreamRef<'static>) -> StreamRef<'static> {
    // SAFETY: the program keeps its stream alive while the hook runs, and we keep it no longer.
    if stream.is_null() { default } else { unsafe { StreamRef::from_raw(stream) } }
}
