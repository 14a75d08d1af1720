//! The kernels that this driver can run. A kernel's handle is its index in the table.

use std::ffi::CStr;

/// Each kernel's name and its number of 64-bit arguments, which is zero if it takes one struct.
pub const KERNELS: [(&CStr, usize); 7] = [
    (c"fill", 3),
    (c"check", 4),
    (c"copy", 3),
    (c"chase", 4),
    (c"copy_two", 6),
    (c"move_segments", 0),
    (c"unpack", 0),
];

pub fn name_of(kernel: usize) -> &'static CStr {
    KERNELS[kernel].0
}
