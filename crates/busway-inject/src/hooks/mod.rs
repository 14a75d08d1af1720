//! The functions that stand in for the driver's and the C library's.

/// Defines hooks of driver functions, and lists them in `HOOKS`. In each body, the name in brackets
/// calls the driver's own function with the hook's arguments.
///
/// No hook is exported. A symbol of ours under a driver function's name would capture weak references
/// and variables of that name, and would make CUDA seem present where it is not.
macro_rules! driver_hooks {
    ($(fn $name:ident $arguments:tt [$forward:ident] $body:block)*) => {
        $(driver_hooks!(@one $name $arguments $forward $body);)*

        pub static HOOKS: &[&crate::hooks::hook::Hook] = &[$(&$name::HOOK),*];
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(,)?) $forward:ident $body:block) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        mod $name {
            use super::*;
            use crate::hooks::hook::Hook;

            type Function = unsafe extern "C" fn($($type),*) -> CUresult;

            pub static HOOK: Hook =
                Hook::new(concat!(stringify!($name), "\0"), || hook as Function as usize, || lazy as Function as usize);

            // This has the compiler check the hook's signature against the driver's.
            const _: fn(&busway_cuda::sys::Api) -> Option<Function> = |api| api.$name;

            unsafe extern "C" fn lazy($($argument: $type),*) -> CUresult {
                // SAFETY: the target is the hook, or another definition of the same symbol.
                unsafe { std::mem::transmute::<usize, Function>(HOOK.lazy_target())($($argument),*) }
            }

            unsafe extern "C" fn hook($($argument: $type),*) -> CUresult {
                // SAFETY: `real` is the driver's function of this name, or zero.
                let real = unsafe { std::mem::transmute::<usize, Option<Function>>(HOOK.real()) };
                let Some(real) = real else {
                    return CUresult::CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND;
                };
                // SAFETY: these are the program's own arguments to this very function.
                let $forward = || unsafe { real($($argument),*) };
                $body
            }
        }
    };
}

mod attributed;
mod batches;
mod contexts;
mod copies;
mod device_memory;
pub mod dladdr;
mod dlsym;
mod hook;
pub mod memory;
mod pinning;
mod proc_address;
pub mod relocations;
mod streams;
mod strided;
mod table;
