//! The cases of one GPU and its host.

use std::{cell::LazyCell, ffi::c_void, ptr};

use busway::{
    Direction::{self, Download, Upload},
    Workers,
    cuda::{call, sys::CU_MEMHOSTALLOC_WRITECOMBINED},
    host::NumaNode,
};
use busway_data::{cases::*, measurement::Key};

use super::{
    error::{Outcome, cannot, ensure_right},
    latency,
    log::Log,
    managed,
    memory::{HostMemory, Reach, Span},
    rig::{Move, Mover, Rig, pin},
    sampling::{self, Times, timed},
    small,
};
use crate::card::Card;

/// Its direction is set for each move.
const ENGINE: Mover = Mover::Engine(Upload);

type Source<'a, T> = &'a dyn Fn() -> Outcome<T>;
type LazyMemory<F> = LazyCell<Outcome<HostMemory>, F>;

fn span_of(memory: &LazyMemory<impl FnOnce() -> Outcome<HostMemory>>) -> Outcome<Span> {
    memory.as_ref().map(|memory| memory.span).map_err(Clone::clone)
}

struct Solo<'a, 'l> {
    rig: &'a Rig<'a>,
    log: &'a Log<'l>,
}

/// The host's own cases run with the first GPU.
pub fn run(rig: &Rig<'_>, card: &mut Card<'_>, log: &Log<'_>, is_first: bool) {
    let Some(_current) = log.unless_gpu_fails(rig.index, rig.context.enter().map_err(Into::into))
    else {
        return;
    };
    let solo = Solo { rig, log };
    let largest = rig.curve.iter().copied().fold(rig.size, usize::max);
    let pageable = LazyCell::new(|| HostMemory::pageable(largest.max(small::TOTAL)));

    // If even this fails, the link counts as idle, and each case below says why.
    let load = rig
        .pinned()
        .or_else(|_| span_of(&pageable))
        .and_then(|host| rig.crossing(Mover::CopyEngine, Upload, host, 1, rig.size));
    let _ = load.and_then(|load| {
        rig.beside(load, || {
            card.read_link_under_load();
            Ok(())
        })
    });

    solo.each_way([UP_PINNED, DOWN_PINNED], Mover::CopyEngine, &rig.curve, || rig.pinned());
    solo.each_way([UP_KERNEL, DOWN_KERNEL], Mover::Kernel, &[rig.size], || rig.pinned());
    solo.each_way([UP_PAGEABLE, DOWN_PAGEABLE], Mover::CopyEngine, &rig.curve, || {
        span_of(&pageable)
    });
    solo.each_way([UP_ENGINE, DOWN_ENGINE], ENGINE, &rig.curve, || span_of(&pageable));
    solo.fresh(DOWN_FRESH, Mover::CopyEngine);
    solo.fresh(DOWN_FRESH_ENGINE, ENGINE);
    solo.other_pinned_kinds();
    solo.in_place();
    solo.both_ways(|| span_of(&pageable));
    solo.both_ways_in_step();
    managed::run(rig, log);
    small::run(rig, log, || span_of(&pageable));
    log.run(solo.key(LATENCY_ZERO_COPY), &[latency::READ], |_| {
        latency::measure(rig, rig, rig.pinned()?)
    });
    solo.pinning();
    solo.numa_nodes();
    if is_first {
        solo.host_copies(Workers::near(card.device), || span_of(&pageable));
    }
}

impl Solo<'_, '_> {
    fn key(&self, case: &str) -> Key {
        Key::new(case, Some(self.rig.index))
    }

    fn each_way(
        &self,
        cases: [&str; 2],
        mover: Mover,
        sizes: &[usize],
        host: impl Fn() -> Outcome<Span>,
    ) {
        self.each_way_at(cases.map(|case| self.key(case)), mover, sizes, host);
    }

    fn each_way_at(
        &self,
        keys: [Key; 2],
        mover: Mover,
        sizes: &[usize],
        host: impl Fn() -> Outcome<Span>,
    ) {
        for (key, direction) in keys.into_iter().zip([Upload, Download]) {
            self.log.run(key, sizes, |len| {
                let host = host()?;
                if direction == Download && host.reach == Reach::Pageable {
                    host.first(len)?.fill_on_cpu(0);
                }
                self.rig.measure(self.rig.crossing(mover, direction, host, 0, len)?)
            });
        }
    }

    fn fresh(&self, case: &str, mover: Mover) {
        let rig = self.rig;
        self.log.run(self.key(case), &[rig.size], |len| {
            let seed = rig.fill(rig.device(0).first(len)?)?;
            sampling::on_host(|| {
                // As a program gets it, so that the engine can see the whole allocation.
                let mut fresh = vec![0u32; len / 4];
                let host = Span { address: fresh.as_mut_ptr() as u64, len, reach: Reach::Pageable };
                let download = rig.crossing(mover, Download, host, 0, len)?;
                let time = timed(|| {
                    rig.enqueue(download, rig.stream())
                        .and_then(|()| Ok(rig.stream().synchronize()?))
                })?;
                rig.verify(host, seed).map(|()| time)
            })
        });
    }

    fn other_pinned_kinds(&self) {
        let (size, log) = (self.rig.size, self.log);
        let registered =
            |is_huge| HostMemory::pageable(size)?.with_huge_pages(is_huge)?.registered();
        let kinds: [(_, Source<'_, HostMemory>); 3] = [
            ([UP_WRITE_COMBINED, DOWN_WRITE_COMBINED], &|| {
                pin(size, CU_MEMHOSTALLOC_WRITECOMBINED, log)
            }),
            ([UP_REGISTERED, DOWN_REGISTERED], &|| registered(false)),
            ([UP_HUGE_PAGE, DOWN_HUGE_PAGE], &|| registered(true)),
        ];
        for (cases, allocate) in kinds {
            let memory = LazyCell::new(allocate);
            self.each_way(cases, Mover::CopyEngine, &[size], || span_of(&memory));
        }
    }

    /// Kernels that read or write memory where it is, and the copy within the device.
    fn in_place(&self) {
        let (rig, log) = (self.rig, self.log);
        let read = |span: Span| {
            let seed = rig.fill(span)?;
            let check = |differs| {
                // SAFETY: the spans outlive the case, which waits for its stream.
                Ok(unsafe {
                    rig.kernels.check(span.address, span.len, seed, differs, rig.stream())
                }?)
            };
            let (times, differs) =
                rig.answer_of(|differs| rig.stopwatch().queued(|| check(differs)))?;
            ensure_right(differs == 0).map(|()| times)
        };
        log.run(self.key(UP_ZERO_COPY), &[rig.size], |len| read(rig.pinned()?.first(len)?));
        log.run(self.key(DOWN_ZERO_COPY), &[rig.size], |len| {
            let (span, seed) = (rig.pinned()?.first(len)?, fastrand::u32(..));
            let times = rig.stopwatch().queued(|| {
                // SAFETY: the spans outlive the case, which waits for its stream.
                Ok(unsafe { rig.kernels.fill(span.address, len, seed, rig.stream()) }?)
            })?;
            ensure_right(span.holds_on_cpu(seed)).map(|()| times)
        });
        log.run(self.key(DEVICE_READ), &[rig.device_size], |len| read(rig.device(0).first(len)?));
        log.run(self.key(DEVICE_COPY), &[rig.device_size], |len| {
            rig.measure(Move {
                mover: Mover::CopyEngine,
                to: rig.device(1).first(len)?,
                from: rig.device(0).first(len)?,
            })
        });
    }

    fn both_ways(&self, pageable: impl Fn() -> Outcome<Span>) {
        let (rig, size) = (self.rig, self.rig.size);
        let other_pinned = LazyCell::new(|| pin(size, 0, self.log));
        let other_pageable = LazyCell::new(|| {
            HostMemory::pageable(size).inspect(|memory| memory.span.fill_on_cpu(0))
        });
        let pinned_pair = || Ok([rig.pinned()?, span_of(&other_pinned)?]);
        let pageable_pair = || Ok([pageable()?, span_of(&other_pageable)?]);
        let kinds: [(_, _, Source<'_, [Span; 2]>); 3] = [
            ([BOTH_UP_PINNED, BOTH_DOWN_PINNED], Mover::CopyEngine, &pinned_pair),
            ([BOTH_UP_PAGEABLE, BOTH_DOWN_PAGEABLE], Mover::CopyEngine, &pageable_pair),
            ([BOTH_UP_ENGINE, BOTH_DOWN_ENGINE], ENGINE, &pageable_pair),
        ];
        for (cases, mover, hosts) in kinds {
            let ways: [(Direction, Direction); 2] = [(Upload, Download), (Download, Upload)];
            for (case, (timed_way, other_way)) in cases.into_iter().zip(ways) {
                self.log.run(self.key(case), &[size], |len| {
                    let [host, other] = hosts()?;
                    let load = rig.crossing(mover, other_way, other, 1, len.min(other.len))?;
                    rig.beside(load, || rig.measure(rig.crossing(mover, timed_way, host, 0, len)?))
                });
            }
        }
    }

    fn both_ways_in_step(&self) {
        /// Bytes that cross again at once come from the CPU's cache, so the link sets the rate and
        /// not the host's memory. nvbandwidth does the same.
        const TIMES: usize = 4;
        let rig = self.rig;
        let size = (rig.size - rig.size % (32 * TIMES)).max(32 * TIMES);
        self.log.run(self.key(BOTH_KERNEL), &[size], |len| {
            let half = len / TIMES / 2;
            let halves = |span: Span| {
                span.first(2 * half).map(|span| [0, half].map(|offset| span.part(offset, half)))
            };
            let (host, device) = (halves(rig.pinned()?)?, halves(rig.device(0))?);
            let seeds = [rig.fill(host[0])?, rig.fill(device[1])?];
            let copies =
                [[device[0].address, host[0].address], [host[1].address, device[1].address]];
            let times = rig.stopwatch().queued(|| {
                // SAFETY: the spans outlive the case, which waits for its stream.
                Ok(unsafe { rig.kernels.copy_two(copies, half, TIMES, rig.stream()) }?)
            })?;
            rig.verify(device[0], seeds[0]).and(rig.verify(host[1], seeds[1])).map(|()| times)
        });
    }

    fn pinning(&self) {
        let size = [self.rig.size.min(64 << 20)];
        self.log.run(self.key(PIN_ALLOCATE), &size, |len| {
            sampling::on_host(|| timed(|| Ok(HostMemory::pinned(len, 0).map(drop)?)))
        });
        self.log.run(self.key(PIN_REGISTER), &size, |len| {
            let memory = HostMemory::pageable(len)?;
            memory.span.fill_on_cpu(0);
            let start = memory.span.address as *mut c_void;
            sampling::on_host(|| {
                timed(|| {
                    // SAFETY: the range is ours, and is unregistered at once.
                    Ok(unsafe {
                        call!(cuMemHostRegister_v2(start, len, 0))
                            .and_then(|()| call!(cuMemHostUnregister(start)))
                    }?)
                })
            })
        });
    }

    fn numa_nodes(&self) {
        let nodes = NumaNode::all(&self.log.probe.root.join("sys"));
        if nodes.len() < 2 {
            return [NUMA_UP, NUMA_DOWN].into_iter().for_each(|case| {
                self.log.skip(case, Some(self.rig.index), "it needs two NUMA nodes")
            });
        }
        let size = self.rig.size.min(64 << 20);
        for node in nodes {
            let memory = LazyCell::new(|| HostMemory::pageable(size)?.on_node(&node)?.registered());
            let keys =
                [NUMA_UP, NUMA_DOWN].map(|case| Key { node: Some(node.id), ..self.key(case) });
            self.each_way_at(keys, Mover::CopyEngine, &[size], || span_of(&memory));
        }
    }

    fn host_copies(&self, workers: &Workers, pageable: impl Fn() -> Outcome<Span>) {
        let measure = |len, copy: &dyn Fn(*mut u8, *const u8) -> Outcome| -> Outcome<Times> {
            let (from, to) = (pageable()?.first(len)?, HostMemory::pageable(len)?);
            let seed = self.rig.fill(from)?;
            to.span.fill_on_cpu(!seed);
            let times = sampling::on_host(|| {
                timed(|| copy(to.span.address as *mut u8, from.address as *const u8))
            })?;
            self.rig.verify(to.span, seed).map(|()| times)
        };
        self.log.run(Key::new(HOST_COPY, None), &[self.rig.size], |len| {
            measure(len, &|to, from| {
                // SAFETY: both ranges are ours, and hold `len` bytes.
                if unsafe { workers.try_copy(to, from, len) } {
                    Ok(())
                } else {
                    cannot("it needs two cores")
                }
            })
        });
        self.log.run(Key::new(HOST_COPY_ONE, None), &[self.rig.size], |len| {
            measure(len, &|to, from| {
                // SAFETY: as above.
                unsafe { ptr::copy_nonoverlapping(from, std::hint::black_box(to), len) };
                Ok(())
            })
        });
    }
}
