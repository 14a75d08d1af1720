//! Records NVTX ranges.
//!
//! CUPTI could record them, but forked data loaders emit ranges too, and would deadlock on its
//! locks.

use std::{
    cell::Cell,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    hash::BuildHasher,
    ptr, slice,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use busway_data::recording::{RangeKey, Record};
use busway_host::hook_guard;

use crate::{clock::now, log, open_ranges, thread_id};

// These follow NVTX 3's nvToolsExt.h and nvtxTypes.h.
const CALLBACKS_TABLE: u32 = 1;
const CORE: c_uint = 1;
const CORE_WITH_DOMAINS: c_uint = 5;
const ASCII: i32 = 1;
const WIDE: i32 = 2;
const REGISTERED: i32 = 3;

#[repr(C)]
struct Callbacks {
    size: usize,
    get_functions: unsafe extern "C" fn(c_uint, *mut *const *mut *const (), *mut c_uint) -> c_int,
}

#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    colour_and_payload: [u32; 7],
    message_type: i32,
    message: *const c_char,
}

thread_local! {
    static DEPTH: Cell<c_int> = const { Cell::new(0) };
    static DEPTH_IN_NCCL: Cell<u32> = const { Cell::new(0) };
}

/// Whether this thread is in an NCCL function. NCCL wraps each of them in an NVTX range.
pub fn is_in_nccl() -> bool {
    DEPTH_IN_NCCL.get() > 0
}

fn track_nccl_depth(domain: usize, step: i32) {
    if domain == Message(ASCII, c"NCCL".as_ptr()).domain() {
        DEPTH_IN_NCCL.set(DEPTH_IN_NCCL.get().saturating_add_signed(step));
    }
}

/// Each library's copy of NVTX calls this, in the library that `NVTX_INJECTION64_PATH` names.
///
/// # Safety
/// `get_table` must be the function that NVTX passed.
#[cfg_attr(busway_preload, unsafe(export_name = "InitializeInjectionNvtx2"))]
pub unsafe extern "C" fn initialize(
    get_table: unsafe extern "C" fn(u32) -> *const c_void,
) -> c_int {
    let functions: [(c_uint, c_uint, *const ()); 16] = [
        (CORE, 4, start as _),
        (CORE, 5, start_ascii as _),
        (CORE, 6, start_wide as _),
        (CORE, 7, end as _),
        (CORE, 8, push as _),
        (CORE, 9, push_ascii as _),
        (CORE, 10, push_wide as _),
        (CORE, 11, pop as _),
        (CORE_WITH_DOMAINS, 2, start_in as _),
        (CORE_WITH_DOMAINS, 3, end_in as _),
        (CORE_WITH_DOMAINS, 4, push_in as _),
        (CORE_WITH_DOMAINS, 5, pop_in as _),
        (CORE_WITH_DOMAINS, 10, register_ascii as _),
        (CORE_WITH_DOMAINS, 11, register_wide as _),
        (CORE_WITH_DOMAINS, 12, domain_ascii as _),
        (CORE_WITH_DOMAINS, 13, domain_wide as _),
    ];
    // SAFETY: NVTX returns a table of `last + 1` function slots. A slot that is not set is a no-op.
    unsafe {
        let Some(callbacks) = get_table(CALLBACKS_TABLE).cast::<Callbacks>().as_ref() else {
            return 0;
        };
        for (module, index, function) in functions {
            let (mut slots, mut last) = (ptr::null(), 0);
            if (callbacks.get_functions)(module, &mut slots, &mut last) != 0
                && index < last
                && let Some(slot) = slots.add(index as usize).read().as_mut()
            {
                *slot = function;
            }
        }
    }
    1
}

/// An NVTX message: its type, and a pointer that is null or valid for the duration of the call.
#[derive(Clone, Copy)]
struct Message(i32, *const c_char);

impl Message {
    fn of(attributes: Option<&Attributes>) -> Self {
        let full = attributes.filter(|full| usize::from(full.size) >= size_of::<Attributes>());
        full.map_or(Self(ASCII, ptr::null()), |full| Self(full.message_type, full.message))
    }

    fn read<T>(self, reader: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: NVTX's strings are null-terminated, and a registered one came from `register`.
        unsafe {
            match self.0 {
                _ if self.1.is_null() => reader(b""),
                ASCII | REGISTERED => reader(CStr::from_ptr(self.1).to_bytes()),
                WIDE => {
                    let wide = slice::from_raw_parts(self.1.cast(), libc::wcslen(self.1.cast()));
                    let text = wide.iter().filter_map(|&point| char::from_u32(point));
                    reader(String::from_iter(text).as_bytes())
                }
                _ => reader(b""),
            }
        }
    }

    fn start(self) -> u64 {
        static LAST: AtomicU64 = AtomicU64::new(0);
        let number = LAST.fetch_add(1, Relaxed) + 1;
        let record = |log: &mut log::Log| {
            let (key, name) = (RangeKey::Numbered(number), self.read(|text| log.name(text)));
            log.push(now(), &Record::RangeStart { key, thread: thread_id::current(), name });
        };
        hook_guard(|| log::with(record));
        number
    }

    fn push(self, domain: usize) -> c_int {
        hook_guard(|| self.read(|text| open_ranges::push(domain as u32, text)));
        track_nccl_depth(domain, 1);
        DEPTH.replace(DEPTH.get().saturating_add(1))
    }

    /// The string is leaked, since NVTX has no function that unregisters one.
    fn register(self) -> *const u8 {
        self.read(|text| [text, b"\0"].concat().leak().as_ptr())
    }

    /// Returns a domain handle. The same name always gives the same handle, which is never null.
    fn domain(self) -> usize {
        self.read(|text| foldhash::fast::FixedState::default().hash_one(text) as u16 as usize + 1)
    }
}

fn close(key: RangeKey) {
    hook_guard(|| log::with(|log| log.push(now(), &Record::RangeEnd { key })));
}

macro_rules! entry_points {
    ($(fn $name:ident($($argument:tt: $type:ty),*) -> $result:ty $body:block)*) => {
        $(extern "C" fn $name($($argument: $type),*) -> $result $body)*
    };
}

entry_points! {
    fn start(attributes: Option<&Attributes>) -> u64 { Message::of(attributes).start() }
    fn start_ascii(text: *const c_char) -> u64 { Message(ASCII, text).start() }
    fn start_wide(text: *const c_char) -> u64 { Message(WIDE, text).start() }
    fn start_in(_: usize, attributes: Option<&Attributes>) -> u64 { start(attributes) }
    fn end(number: u64) -> () { close(RangeKey::Numbered(number)) }
    fn end_in(_: usize, number: u64) -> () { end(number) }
    fn push(attributes: Option<&Attributes>) -> c_int { push_in(0, attributes) }
    fn push_ascii(text: *const c_char) -> c_int { Message(ASCII, text).push(0) }
    fn push_wide(text: *const c_char) -> c_int { Message(WIDE, text).push(0) }
    fn push_in(domain: usize, attributes: Option<&Attributes>) -> c_int { Message::of(attributes).push(domain) }
    fn pop() -> c_int { pop_in(0) }
    fn pop_in(domain: usize) -> c_int {
        hook_guard(|| open_ranges::pop(domain as u32));
        track_nccl_depth(domain, -1);
        DEPTH.replace((DEPTH.get() - 1).max(0)) - 1
    }
    fn register_ascii(_: usize, text: *const c_char) -> *const u8 { Message(ASCII, text).register() }
    fn register_wide(_: usize, text: *const c_char) -> *const u8 { Message(WIDE, text).register() }
    fn domain_ascii(name: *const c_char) -> usize { Message(ASCII, name).domain() }
    fn domain_wide(name: *const c_char) -> usize { Message(WIDE, name).domain() }
}
