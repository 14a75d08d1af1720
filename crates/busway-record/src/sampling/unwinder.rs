//! Unwinds a copy of a native stack, by the `.eh_frame` tables of the files that it runs.

use std::{fs::File, ops::Range};

use foldhash::HashSet;
use framehop::{
    ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder as _,
    x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64},
};
use object::{Object, ObjectSection, ObjectSegment, ReadCache, read::elf::ElfFile64};

use crate::{
    clock::now,
    maps::{self, Mapping},
};

/// The frames beyond this much of a stack are left out.
pub const STACK_LEN: usize = 32 << 10;
const MAX_FRAMES: usize = 128;
/// How many guesses at a blocked thread's frame pointer are tried.
const MAX_GUESSES: usize = 16;
/// The nanoseconds between readings of the process's mappings.
const MAPPINGS_LIFETIME: i64 = 1_000_000_000;

pub struct Snapshot<'a> {
    pub instruction: u64,
    pub stack_pointer: u64,
    pub frame_pointer: Option<u64>,
    /// A copy of the stack, from the stack pointer up.
    pub stack: &'a [u8],
}

impl Snapshot<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let bytes = self.stack.get(address.checked_sub(self.stack_pointer)? as usize..)?;
        bytes.first_chunk().copied().map(u64::from_ne_bytes)
    }

    fn addresses(&self) -> Range<u64> {
        self.stack_pointer..self.stack_pointer + self.stack.len() as u64
    }
}

#[derive(Default)]
pub struct Unwinder {
    pub mappings: Vec<Mapping>,
    mappings_read_at: i64,
    /// The starts of the mappings whose tables have been looked for.
    loaded: HashSet<u64>,
    tables: UnwinderX86_64<Vec<u8>>,
    cache: CacheX86_64,
}

impl Unwinder {
    /// Returns an address just past each frame's current instruction, innermost first.
    pub fn unwind(&mut self, snapshot: &Snapshot<'_>) -> Vec<u64> {
        if now() - self.mappings_read_at > MAPPINGS_LIFETIME {
            self.read_mappings();
        }
        // A frame pointer of zero would end the stack, whereas this one fails.
        let (frames, is_whole) = self.unwind_from(snapshot, snapshot.frame_pointer.unwrap_or(1));
        if is_whole || snapshot.frame_pointer.is_some() {
            return frames;
        }
        // `/proc` does not give the frame pointer. It points at its caller's, before a return address.
        let is_frame = |&address: &u64| {
            let callers = snapshot.word(address).unwrap_or(0);
            let returns = snapshot.word(address + 8).unwrap_or(0);
            !(snapshot.stack_pointer..=address).contains(&callers)
                && maps::containing(&self.mappings, returns).is_some()
        };
        // The ABI aligns frames to 16 bytes.
        let aligned = snapshot.addresses().step_by(8).filter(|address| address % 16 == 0);
        let guesses = Vec::from_iter(aligned.filter(is_frame).take(MAX_GUESSES));
        let mut attempts = guesses.into_iter().map(|guess| self.unwind_from(snapshot, guess));
        attempts.find(|attempt| attempt.1).map_or(frames, |attempt| attempt.0)
    }

    fn read_mappings(&mut self) {
        let mappings = maps::executable();
        if !self
            .mappings
            .iter()
            .all(|old| maps::containing(&mappings, old.addresses.start) == Some(old))
        {
            *self = Self::default();
        }
        (self.mappings, self.mappings_read_at) = (mappings, now());
    }

    /// Also returns whether it reached the thread's first function.
    fn unwind_from(&mut self, snapshot: &Snapshot<'_>, frame_pointer: u64) -> (Vec<u64>, bool) {
        let mut registers =
            UnwindRegsX86_64::new(snapshot.instruction, snapshot.stack_pointer, frame_pointer);
        let mut address = FrameAddress::from_instruction_pointer(snapshot.instruction);
        let mut frames = Vec::new();
        while let Some(mapping) = maps::containing(&self.mappings, address.address_for_lookup())
            && frames.len() < MAX_FRAMES
        {
            if self.loaded.insert(mapping.addresses.start) {
                module(mapping).into_iter().for_each(|module| self.tables.add_module(module));
            }
            frames.push(address.address_for_lookup() + 1);
            let mut read = |address| snapshot.word(address).ok_or(());
            match self.tables.unwind_frame(address, &mut registers, &mut self.cache, &mut read) {
                Ok(None) => return (frames, true),
                caller => match caller.ok().flatten().and_then(FrameAddress::from_return_address) {
                    Some(caller) => address = caller,
                    None => break,
                },
            }
        }
        (frames, false)
    }
}

/// The tables are copied, since a mapped file could be truncated under us.
fn module(mapping: &Mapping) -> Option<Module<Vec<u8>>> {
    let file = ReadCache::new(File::open(&mapping.path).ok()?);
    let elf = ElfFile64::<object::Endianness, _>::parse(&file).ok()?;
    let text = elf.section_by_name(".text")?.address();
    let segment =
        elf.segments().find(|it| (it.address()..it.address() + it.size()).contains(&text))?;
    // What the loader added to the file's addresses.
    let bias = (mapping.addresses.start.wrapping_sub(mapping.offset))
        .wrapping_add(segment.file_range().0)
        .wrapping_sub(segment.address());
    let section = |name| {
        let section = elf.section_by_name(name)?;
        Some((section.address()..section.address() + section.size(), section.data().ok()?.to_vec()))
    };
    let (eh_frame_svma, eh_frame) = section(".eh_frame").unzip();
    let (eh_frame_hdr_svma, eh_frame_hdr) = section(".eh_frame_hdr").unzip();
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma,
        eh_frame,
        eh_frame_hdr_svma,
        eh_frame_hdr,
        ..Default::default()
    };
    Some(Module::new(String::new(), mapping.addresses.clone(), bias, sections))
}
