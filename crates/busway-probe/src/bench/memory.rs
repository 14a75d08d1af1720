//! The kinds of host memory, and filling and checking them on the CPU.

use std::{ffi::c_void, ptr, slice, thread};

use busway::{
    cuda::{
        Context, call,
        kernels::pattern,
        query, registration,
        sys::{CU_MEMHOSTALLOC_DEVICEMAP, CUmemAttach_flags},
    },
    host::NumaNode,
};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::error::{CaseResult, cannot_run};

const HUGE_PAGE: usize = 2 << 20;

/// Which processor fills and verifies a span.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Device memory, and pinned memory, whose lines would otherwise sit in the CPU's cache.
    Gpu,
    /// Registered memory, which the CPU fills because not every GPU sees it at the host's address.
    Cpu,
    /// Pageable memory, which the CPU fills. A copy of it blocks its caller.
    Pageable,
}

#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub len: usize,
    pub access: Access,
}

impl Span {
    pub fn first(self, len: usize) -> CaseResult<Self> {
        if len <= self.len {
            Ok(Self { len, ..self })
        } else {
            cannot_run("larger sizes do not fit the memory that is free or can be pinned")
        }
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { address: self.address + offset as u64, len, ..self }
    }

    pub fn fill_on_cpu(self, seed: u32) {
        self.on_all_cores(|first, words| {
            fill(words, first, seed);
            true
        });
    }

    pub fn fill_on_this_thread(self, seed: u32) {
        // SAFETY: the span is live host memory, which nothing else uses just now.
        fill(unsafe { slice::from_raw_parts_mut(self.address as *mut u32, self.len / 4) }, 0, seed);
    }

    pub fn verify_on_cpu(self, seed: u32) -> bool {
        self.on_all_cores(|first, words| {
            words
                .iter()
                .zip(first..)
                .fold(0, |wrong, (word, index)| wrong | (word ^ pattern(index, seed)))
                == 0
        })
    }

    fn on_all_cores(self, work: impl Fn(usize, &mut [u32]) -> bool + Sync) -> bool {
        // SAFETY: the span is live host memory, which nothing else uses just now.
        let words = unsafe { slice::from_raw_parts_mut(self.address as *mut u32, self.len / 4) };
        let share = words
            .len()
            .div_ceil(thread::available_parallelism().map_or(1, usize::from).min(16))
            .max(HUGE_PAGE);
        thread::scope(|scope| {
            let work = &work;
            let threads: Vec<_> = words
                .chunks_mut(share)
                .enumerate()
                .map(|(index, part)| scope.spawn(move || work(index * share, part)))
                .collect();
            threads.into_iter().all(|thread| thread.join().expect("the work does not panic"))
        })
    }
}

fn fill(words: &mut [u32], first: usize, seed: u32) {
    words.iter_mut().zip(first..).for_each(|(word, index)| *word = pattern(index, seed));
}

/// Host memory that is freed on drop.
pub struct HostMemory {
    pub span: Span,
    owner: Owner,
    context: Option<Context>,
}

enum Owner {
    Pinned { start: usize },
    Managed,
    Mapped { start: usize, len: usize, is_registered: bool },
}

impl HostMemory {
    pub fn pinned(len: usize, flags: u32) -> busway::cuda::Result<Self> {
        let context = Context::current()?;
        // SAFETY: the only pointer is to a local.
        let start: *mut c_void =
            unsafe { query!(|out| cuMemHostAlloc(out, len, flags | CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        let span = Span { address: start as u64, len, access: Access::Gpu };
        let mut memory = Self { span, owner: Owner::Pinned { start: start as usize }, context };
        // It differs only for write-combined memory, which the CPU never touches here.
        memory.span.address = registration::device_address(start.cast())?;
        Ok(memory)
    }

    pub fn managed(len: usize) -> CaseResult<Self> {
        // SAFETY: the only pointer is to a local.
        let address = unsafe {
            query!(|out| cuMemAllocManaged(out, len, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0))
        }?;
        Ok(Self {
            span: Span { address, len, access: Access::Gpu },
            owner: Owner::Managed,
            context: Context::current()?,
        })
    }

    /// Untouched pages, of the size that the system picks.
    pub fn pageable(len: usize) -> CaseResult<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new private mapping aliases nothing.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, access, MapFlags::PRIVATE)
        }
        .or_else(|error| cannot_run(&format!("cannot allocate host memory: {error}")))?
            as usize;
        let span = Span {
            address: start.next_multiple_of(HUGE_PAGE) as u64,
            len,
            access: Access::Pageable,
        };
        Ok(Self {
            span,
            owner: Owner::Mapped { start, len: len + HUGE_PAGE, is_registered: false },
            context: Context::current()?,
        })
    }

    pub fn with_huge_pages(self, is_huge: bool) -> CaseResult<Self> {
        let is_off = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
            .map_or(true, |mode| mode.contains("[never]"));
        let advice = if is_huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: the advice changes no contents.
        let is_refused =
            unsafe { mm::madvise(self.span.address as *mut c_void, self.span.len, advice) }
                .is_err();
        if is_huge && (is_off || is_refused) {
            cannot_run("transparent huge pages are turned off")
        } else {
            Ok(self)
        }
    }

    pub fn on_node(self, node: &NumaNode) -> CaseResult<Self> {
        let start = self.span.address as usize;
        if node.prefer_for(start..start + self.span.len) {
            Ok(self)
        } else {
            cannot_run("this process may not place memory on that node")
        }
    }

    pub fn registered(mut self) -> CaseResult<Self> {
        self.span.fill_on_cpu(0);
        // SAFETY: the range is ours, and `drop` unregisters it.
        unsafe { call!(cuMemHostRegister_v2(self.span.address as *mut c_void, self.span.len, 0)) }?;
        if let Owner::Mapped { is_registered, .. } = &mut self.owner {
            *is_registered = true;
        }
        self.span.access = Access::Cpu;
        Ok(self)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let _current = self.context.map(Context::enter);
        let address = self.span.address as *mut c_void;
        // SAFETY: we own the memory, and the driver waits for the GPU before it frees it.
        unsafe {
            match self.owner {
                Owner::Pinned { start } => drop(call!(cuMemFreeHost(start as *mut c_void))),
                Owner::Managed => drop(call!(cuMemFree_v2(self.span.address))),
                Owner::Mapped { start, len, is_registered } => {
                    if !is_registered || call!(cuMemHostUnregister(address)).is_ok() {
                        let _ = mm::munmap(start as *mut c_void, len);
                    }
                }
            }
        }
    }
}
