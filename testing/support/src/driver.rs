//! Puts the test driver under the tests or, with `BUSWAY_TEST_GPU` set, the machine's real one.

use std::{
    env,
    ffi::{CStr, CString, c_char},
    fs, mem,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::PathBuf,
};

use busway_cuda::sys::CUdevice_attribute;

/// Whether the tests are to use a real GPU.
pub fn on_gpu() -> bool {
    env::var_os("BUSWAY_TEST_GPU").is_some()
}

/// The folder of the running test, where cargo and the GPU bundle both put the test driver.
pub fn test_dir() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().to_owned()
}

/// A folder for `LD_LIBRARY_PATH` in which `libcuda.so.1`, NVML, CUPTI and cuBLAS are the test driver.
pub fn driver_dir() -> PathBuf {
    let dir = test_dir().join("test-driver");
    fs::create_dir_all(&dir).unwrap();
    for name in ["libcuda.so.1", "libnvidia-ml.so.1", "libcupti.so.12", "libcublas.so.12"] {
        // Another test may have made it.
        let _ = symlink("../libtest_driver.so", dir.join(name));
    }
    assert!(dir.join("libcuda.so.1").exists(), "the test driver is not beside the test");
    dir
}

/// Loads the test driver, unless on a GPU. Later requests for `libcuda.so.1` then get it.
pub fn load_driver() {
    if !on_gpu() {
        let path = CString::new(driver_dir().join("libcuda.so.1").as_os_str().as_bytes()).unwrap();
        // SAFETY: the path is a C string, and the library has no constructors of note.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
    }
}

/// A function of the loaded driver, looked up by `dlsym` as programs do.
///
/// # Safety
/// `F` must be the function's type.
pub unsafe fn driver_function<F>(name: &CStr) -> F {
    // SAFETY: both names are C strings; the caller guarantees the type.
    unsafe {
        let found =
            libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!found.is_null(), "the driver has no {name:?}");
        mem::transmute_copy(&found)
    }
}

/// Of the test driver's calls whose name starts with `prefix`, lets `skip` through and fails the
/// next `times`.
pub fn fail_calls(prefix: &CStr, skip: u64, times: u64) -> u64 {
    // SAFETY: this is the function's type, and `prefix` is a C string.
    unsafe {
        driver_function::<unsafe extern "C" fn(*const c_char, u64, u64) -> u64>(c"testDriverFail")(
            prefix.as_ptr(),
            skip,
            times,
        )
    }
}

/// Ends [`fail_calls`], and returns how many of its failures had not happened.
pub fn stop_failing() -> u64 {
    fail_calls(c"", 0, 0)
}

pub fn corrupt_next_dma() {
    // SAFETY: this is the function's type.
    unsafe { driver_function::<extern "C" fn()>(c"testDriverCorruptNextDma")() }
}

pub fn set_attribute(attribute: CUdevice_attribute, value: i32) {
    type Set = extern "C" fn(CUdevice_attribute, i32);
    // SAFETY: this is the function's type.
    unsafe { driver_function::<Set>(c"testDriverSetAttribute")(attribute, value) }
}

pub fn hold_dmas(hold: bool) {
    // SAFETY: this is the function's type.
    unsafe { driver_function::<extern "C" fn(bool)>(c"testDriverHoldDmas")(hold) }
}

pub fn wait_for_held_dmas(streams: usize) {
    // SAFETY: this is the function's type.
    unsafe { driver_function::<extern "C" fn(usize)>(c"testDriverWaitForHeldDmas")(streams) }
}

pub fn pinned_bytes() -> usize {
    // SAFETY: this is the function's type.
    unsafe { driver_function::<extern "C" fn() -> usize>(c"testDriverPinnedBytes")() }
}

pub fn device_bytes() -> usize {
    // SAFETY: this is the function's type.
    unsafe { driver_function::<extern "C" fn() -> usize>(c"testDriverDeviceBytes")() }
}
