//! A loaded library or executable, read from its ELF tables in memory.

use std::{
    ffi::{c_int, c_void},
    mem, slice,
    sync::atomic::{AtomicUsize, Ordering::Release},
};

use busway_host::pages::PAGE;
use elf::{
    abi::*,
    dynamic::DynamicTable,
    endian::LittleEndian,
    file::Class::ELF64,
    hash::{GnuHashTable, SysVHashTable},
    relocation::{Rela, RelaIterator},
    string_table::StringTable,
    symbol::{Symbol, SymbolTable},
};
use libc::{Elf64_Phdr, dl_phdr_info};
use rustix::mm::{self, MprotectFlags};

use super::{fork_lock, next::NextFunction};

pub struct Module<'a> {
    pub base: usize,
    /// How often the process has loaded or unloaded a module, which is at least once.
    pub list_changes: u64,
    path: &'a [u8],
    segments: &'a [Elf64_Phdr],
}

/// The first answer that `visit` gives, in load order. No module can be unloaded meanwhile, and
/// `visit` must not call the loader, whose other lock is taken before this one.
pub fn find_module<T>(mut visit: impl FnMut(&Module<'_>) -> Option<T>) -> Option<T> {
    type Visit<'v> = &'v mut dyn FnMut(&Module<'_>) -> bool;
    type Callback = unsafe extern "C" fn(&dl_phdr_info, usize, *mut c_void) -> c_int;
    unsafe extern "C" fn callback(info: &dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a module, and `visit` is the closure below.
        unsafe {
            let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let path = std::ffi::CStr::from_ptr(info.dlpi_name).to_bytes();
            let list_changes = info.dlpi_adds + info.dlpi_subs;
            let module = Module { base: info.dlpi_addr as usize, list_changes, path, segments };
            (*visit.cast::<Visit<'_>>())(&module).into()
        }
    }
    static ITERATE: NextFunction = NextFunction::named(c"dl_iterate_phdr");
    let mut answer = None;
    let mut visit: Visit<'_> = &mut |module| {
        answer = visit(module);
        answer.is_some()
    };
    // SAFETY: every x86-64 glibc has this function, and `callback` expects this closure.
    unsafe {
        let iterate: unsafe extern "C" fn(Callback, *mut c_void) -> c_int =
            mem::transmute(ITERATE.glibc_address());
        fork_lock::with_fork_blocked(|| iterate(callback, (&raw mut visit).cast()));
    }
    answer
}

impl<'a> Module<'a> {
    /// The module that holds an address.
    ///
    /// # Safety
    /// That module must stay loaded for `'a`.
    pub unsafe fn holding(address: usize) -> Option<Self> {
        find_module(|module| {
            // SAFETY: only the lifetime changes, which the caller guarantees.
            let extend = || unsafe { mem::transmute(Module { ..*module }) };
            module.holds(address).then(extend)
        })
    }

    /// An address inside the module.
    pub fn first_address(&self) -> Option<usize> {
        let segment = self.segments.iter().find(|segment| segment.p_type == PT_LOAD)?;
        Some(self.base.wrapping_add(segment.p_vaddr as usize))
    }

    pub fn holds(&self, address: usize) -> bool {
        self.segment_at(PT_LOAD, address).is_some()
    }

    /// Whether the loader would answer a request for this library with this module.
    pub fn is_named(&self, library: &str) -> bool {
        self.path.rsplit(|&byte| byte == b'/').next() == Some(library.as_bytes())
            || self.names(DT_SONAME).any(|name| name == library.as_bytes())
    }

    pub fn needs(&self, library: &str) -> bool {
        self.names(DT_NEEDED).any(|name| name == library.as_bytes())
    }

    pub fn symbols(&self) -> Option<Symbols<'a>> {
        Some(Symbols {
            table: SymbolTable::new(LittleEndian, ELF64, self.table(DT_SYMTAB)?),
            names: StringTable::new(self.table(DT_STRTAB)?),
            gnu_hash: self
                .table(DT_GNU_HASH)
                .and_then(|bytes| GnuHashTable::new(LittleEndian, ELF64, bytes).ok()),
            sysv_hash: self
                .table(DT_HASH)
                .and_then(|bytes| SysVHashTable::new(LittleEndian, ELF64, bytes).ok()),
        })
    }

    /// The relocations that name a symbol.
    pub fn relocations(&self) -> impl Iterator<Item = Rela> + 'a {
        let read = |table, size, skipped: usize| {
            let start = skipped.checked_mul(size_of::<libc::Elf64_Rela>())?;
            let bytes = self.table(table)?.get(start..self.entries(size).next()?)?;
            Some(RelaIterator::new(LittleEndian, ELF64, bytes))
        };
        // Most relocations name no symbol, and the linker puts those first.
        let relative = self.entries(DT_RELACOUNT).next().unwrap_or(0);
        [read(DT_RELA, DT_RELASZ, relative), read(DT_JMPREL, DT_PLTRELSZ, 0)]
            .into_iter()
            .flatten()
            .flatten()
            .filter(|relocation| relocation.r_sym != 0)
    }

    /// The word that a relocation fills, unless it is unaligned or in code.
    pub fn slot(&self, relocation: &Rela) -> Option<&'a AtomicUsize> {
        let address = self.base.wrapping_add(relocation.r_offset as usize);
        let is_data = self.segment_at(PT_LOAD, address)?.p_flags & (PF_W | PF_X) == PF_W;
        // SAFETY: the word is aligned, and mapped for as long as the module is.
        (is_data && address.is_multiple_of(size_of::<usize>()))
            .then(|| unsafe { AtomicUsize::from_ptr(address as *mut usize) })
    }

    /// Stores into a [`slot`](Self::slot), which the loader may have made read-only.
    ///
    /// # Safety
    /// The loader must have finished relocating the module, and `value` must suit the slot's readers.
    pub unsafe fn write(&self, slot: &AtomicUsize, value: usize) {
        let page = slot.as_ptr() as usize / PAGE * PAGE;
        // The loader protects a page only if the read-only segment reaches that page's end.
        let is_protected = self.segment_at(PT_GNU_RELRO, page + PAGE - 1).is_some();
        // SAFETY: the page is this module's data, and it gets its protection back.
        let protect = |access| unsafe { mm::mprotect(page as *mut c_void, PAGE, access) };
        if !is_protected {
            slot.store(value, Release);
        } else if protect(MprotectFlags::READ | MprotectFlags::WRITE).is_ok() {
            slot.store(value, Release);
            let _ = protect(MprotectFlags::READ);
        }
    }

    fn segment_at(&self, kind: u32, address: usize) -> Option<&'a Elf64_Phdr> {
        let offset = address.wrapping_sub(self.base) as u64;
        self.segments.iter().find(|segment| {
            segment.p_type == kind && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz
        })
    }

    /// From an address to the end of its segment, since several tables do not record their length.
    fn bytes_from(&self, address: usize) -> Option<&'a [u8]> {
        let segment =
            self.segment_at(PT_LOAD, address).filter(|found| found.p_flags & PF_R != 0)?;
        let end = self.base.wrapping_add((segment.p_vaddr + segment.p_memsz) as usize);
        // SAFETY: the loader mapped the segment, and only its constant tables are read.
        Some(unsafe { slice::from_raw_parts(address as *const u8, end - address) })
    }

    /// The values of the dynamic section's entries with this tag.
    fn entries(&self, tag: i64) -> impl Iterator<Item = usize> + 'a {
        let segment = self.segments.iter().find(|segment| segment.p_type == PT_DYNAMIC);
        let bytes = segment
            .and_then(|segment| self.bytes_from(self.base.wrapping_add(segment.p_vaddr as usize)));
        DynamicTable::new(LittleEndian, ELF64, bytes.unwrap_or_default())
            .into_iter()
            .take_while(|entry| entry.d_tag != DT_NULL)
            .filter(move |entry| entry.d_tag == tag)
            .map(|entry| entry.d_val() as usize)
    }

    /// glibc turns a table's offset into an address, except in a read-only dynamic section.
    fn table(&self, tag: i64) -> Option<&'a [u8]> {
        let place = self.entries(tag).next()?;
        self.bytes_from(place).or_else(|| self.bytes_from(self.base.wrapping_add(place)))
    }

    fn names(&self, tag: i64) -> impl Iterator<Item = &'a [u8]> {
        self.entries(tag)
            .filter_map(|offset| StringTable::new(self.table(DT_STRTAB)?).get_raw(offset).ok())
    }
}

/// A module's dynamic symbols.
pub struct Symbols<'a> {
    table: SymbolTable<'a, LittleEndian>,
    names: StringTable<'a>,
    gnu_hash: Option<GnuHashTable<'a, LittleEndian>>,
    sysv_hash: Option<SysVHashTable<'a, LittleEndian>>,
}

impl<'a> Symbols<'a> {
    pub fn definition(&self, name: &[u8]) -> Option<Symbol> {
        let found = match &self.gnu_hash {
            Some(hash) => hash.find(name, &self.table, &self.names),
            None => self.sysv_hash.as_ref()?.find(name, &self.table, &self.names),
        };
        Some(found.ok()??.1).filter(|symbol| !symbol.is_undefined())
    }

    /// The name of the symbol that a relocation takes from another module.
    pub fn imported_by(&self, relocation: &Rela) -> Option<&'a [u8]> {
        let symbol = self.table.get(relocation.r_sym as usize).ok().filter(Symbol::is_undefined)?;
        self.names.get_raw(symbol.st_name as usize).ok()
    }
}
