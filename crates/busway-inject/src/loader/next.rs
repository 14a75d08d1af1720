//! Look-ups that go past this library.

use std::{
    ffi::{CStr, c_char, c_void},
    hint::black_box,
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// A function of the C library's, which is looked up at its first use.
pub struct NextFunction(&'static CStr, AtomicUsize);

impl NextFunction {
    pub const fn named(name: &'static CStr) -> Self {
        Self(name, AtomicUsize::new(0))
    }

    /// The next definition, which may be another preloaded library's.
    pub fn address(&self) -> usize {
        self.cached(|| next_definition(self.0).unwrap_or(0))
    }

    /// glibc's own definition, past any sanitizer's.
    pub fn glibc_address(&self) -> usize {
        // SAFETY: both strings are C strings.
        self.cached(|| unsafe {
            libc::dlvsym(libc::RTLD_NEXT, self.0.as_ptr(), c"GLIBC_2.2.5".as_ptr()) as usize
        })
    }

    fn cached(&self, find: impl FnOnce() -> usize) -> usize {
        if self.1.load(Relaxed) == 0 {
            self.1.store(find(), Relaxed);
        }
        self.1.load(Relaxed)
    }
}

/// glibc's `dlsym`, unless another preloaded library, such as a GPU-sharing shim, hooks it after us.
pub fn next_dlsym() -> Dlsym {
    static DLSYM: NextFunction = NextFunction::named(c"dlsym");
    // SAFETY: glibc defines `dlsym`, with this type.
    unsafe { mem::transmute::<usize, Dlsym>(DLSYM.address()) }
}

/// The address of a symbol in the libraries loaded after this one.
pub fn next_definition(name: &CStr) -> Option<usize> {
    look_up(libc::RTLD_NEXT, name)
}

/// The address of a symbol in the global scope.
pub fn find_global(name: &CStr) -> Option<usize> {
    look_up(libc::RTLD_DEFAULT, name)
}

fn look_up(handle: *mut c_void, name: &CStr) -> Option<usize> {
    static DLSYM: NextFunction = NextFunction::named(c"dlsym");
    // SAFETY: every x86-64 glibc has this version of `dlsym`, and `name` is a C string. `black_box`
    // prevents a tail call, so the search starts from this library.
    let found = unsafe {
        black_box(mem::transmute::<usize, Dlsym>(DLSYM.glibc_address())(handle, name.as_ptr()))
    };
    if found.is_null() {
        // SAFETY: it only clears the error that we caused.
        unsafe { libc::dlerror() };
    }
    (!found.is_null()).then_some(found as usize)
}
