//! Libraries with variables named like the driver's functions.
//!
//! Loaders in the style of cuew keep each driver function in a global pointer of the same name. The
//! dynamic linker binds those names to our exports, and the loader's first store would hit our code.
//! It has to call `dlsym` before that, which is our chance to point it back at its own variables.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    os::unix::fs::FileExt,
    slice,
};

use libc::{Elf64_Sym, dl_phdr_info};

const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_SYMTAB: u64 = 6;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const R_X86_64_64: u32 = 1;
const R_X86_64_GLOB_DAT: u32 = 6;
const STT_OBJECT: u8 = 1;

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

/// A loaded library or executable.
struct Module<'a> {
    base: usize,
    segments: &'a [libc::Elf64_Phdr],
}

impl Module<'_> {
    /// The module that holds an address, which must stay loaded while the result is used.
    unsafe fn holding(address: usize) -> Option<Self> {
        unsafe extern "C" fn visit(
            info: *mut dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes a module, and `search` is the pair below.
            unsafe {
                let (address, found) = &mut *search.cast::<(usize, Option<Module<'_>>)>();
                let segments = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
                *found = Some(Module { base: (*info).dlpi_addr as usize, segments })
                    .filter(|module| module.holds(*address));
                found.is_some().into()
            }
        }
        let mut search = (address, None::<Self>);
        // SAFETY: `visit` expects this pair.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn ours() -> Option<Self> {
        // SAFETY: this library is never unloaded.
        unsafe { Self::holding(is_in_this_library as *const () as usize) }
    }

    fn holds(&self, address: usize) -> bool {
        let offset = address.wrapping_sub(self.base) as u64;
        self.segments.iter().any(|segment| {
            segment.p_type == libc::PT_LOAD
                && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz
        })
    }

    fn dynamic_entry(&self, tag: u64) -> Option<usize> {
        let segment = self.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC)?;
        let start = self.base.wrapping_add(segment.p_vaddr as usize) as *const [u64; 2];
        // SAFETY: the loader mapped this segment.
        let entries = unsafe {
            slice::from_raw_parts(start, segment.p_memsz as usize / size_of::<[u64; 2]>())
        };
        entries
            .iter()
            .take_while(|entry| entry[0] != 0)
            .find(|entry| entry[0] == tag)
            .map(|entry| entry[1] as usize)
    }

    /// glibc has made these entries into addresses, except in a read-only dynamic segment.
    fn table(&self, tag: u64) -> Option<usize> {
        self.dynamic_entry(tag).filter(|&address| self.holds(address))
    }
}

pub fn is_in_this_library(address: usize) -> bool {
    Module::ours().is_some_and(|ours| ours.holds(address))
}

/// Rebinds the variables that the module at `caller` defines, where they were bound to us.
pub fn give_back_variables(caller: usize) -> Option<()> {
    // SAFETY: the caller's code is running.
    let (module, ours) = (unsafe { Module::holding(caller) }?, Module::ours()?);
    let symbols = module.table(DT_SYMTAB)? as *const Elf64_Sym;
    let count = module.dynamic_entry(DT_RELASZ)? / size_of::<Relocation>();
    // SAFETY: the loader has read these very tables.
    let relocations =
        unsafe { slice::from_raw_parts(module.table(DT_RELA)? as *const Relocation, count) };
    // Most relocations name no symbol, and the linker puts those first.
    for relocation in relocations.get(module.dynamic_entry(DT_RELACOUNT).unwrap_or(0)..)? {
        if ![R_X86_64_64, R_X86_64_GLOB_DAT].contains(&relocation.kind) {
            continue;
        }
        let slot = module.base.wrapping_add(relocation.offset);
        // SAFETY: the loader has read this symbol, and written this slot.
        let (symbol, bound_to) = unsafe {
            (&*symbols.add(relocation.symbol as usize), (slot as *const usize).read_unaligned())
        };
        if symbol.st_shndx != 0 && symbol.st_info & 0xF == STT_OBJECT && ours.holds(bound_to) {
            let own = module
                .base
                .wrapping_add(symbol.st_value as usize)
                .wrapping_add_signed(relocation.addend);
            // The slot is read-only by now. This way changes no protection under another thread.
            File::options()
                .write(true)
                .open("/proc/self/mem")
                .ok()?
                .write_at(&own.to_ne_bytes(), slot as u64)
                .ok()?;
        }
    }
    Some(())
}
