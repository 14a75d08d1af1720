//! The processor's last-level cache.

use std::{arch::x86_64::__cpuid, sync::LazyLock};

/// Bytes of level-3 cache that all of a socket's cores and its PCIe ports share. That is Intel's
/// design; on AMD's processors each few cores have their own, and this is zero.
pub fn shared_cache_size() -> usize {
    // The answer is cached, since `cpuid` traps in a virtual machine.
    static SIZE: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: neither call has preconditions on x86-64.
        let (vendor, size) =
            unsafe { (__cpuid(0).ebx, libc::sysconf(libc::_SC_LEVEL3_CACHE_SIZE)) };
        if vendor.to_le_bytes() == *b"Genu" { size.max(0) as usize } else { 0 }
    });
    *SIZE
}
