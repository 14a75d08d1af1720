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
    error::{CaseResult, cannot_run, ensure_correct},
    fixture::{CopyMethod, CopyOp, Fixture, pin},
    latency, managed,
    memory::{Access, HostMemory, Span},
    runner::CaseRunner,
    sampling::{self, Times, timed},
    small,
};
use crate::probed_gpu::ProbedGpu;

/// Its direction is replaced for each copy.
const ENGINE: CopyMethod = CopyMethod::Engine(Upload);

type Source<'a, T> = &'a dyn Fn() -> CaseResult<T>;
type LazyMemory<F> = LazyCell<CaseResult<HostMemory>, F>;

fn span_of(memory: &LazyMemory<impl FnOnce() -> CaseResult<HostMemory>>) -> CaseResult<Span> {
    memory.as_ref().map(|memory| memory.span).map_err(Clone::clone)
}

struct SingleGpu<'a, 'l> {
    fixture: &'a Fixture<'a>,
    runner: &'a CaseRunner<'l>,
}

/// The host's own cases run with the first GPU.
pub fn run(
    fixture: &Fixture<'_>,
    probed: &mut ProbedGpu<'_>,
    runner: &CaseRunner<'_>,
    is_first: bool,
) {
    let Some(_current) =
        runner.or_fail_all_cases(fixture.index, fixture.context.enter().map_err(Into::into))
    else {
        return;
    };
    let single = SingleGpu { fixture, runner };
    let largest = fixture.curve.iter().copied().fold(fixture.size, usize::max);
    let pageable = LazyCell::new(|| HostMemory::pageable(largest.max(small::TOTAL)));

    // If even this fails, the link counts as idle, and each case below says why.
    let load = fixture.pinned().or_else(|_| span_of(&pageable)).and_then(|host| {
        fixture.host_device_copy(CopyMethod::CopyEngine, Upload, host, 1, fixture.size)
    });
    let _ = load.and_then(|load| {
        fixture.under_load(load, || {
            probed.read_link_under_load();
            Ok(())
        })
    });

    single.h2d_and_d2h([UP_PINNED, DOWN_PINNED], CopyMethod::CopyEngine, &fixture.curve, || {
        fixture.pinned()
    });
    single.h2d_and_d2h([UP_KERNEL, DOWN_KERNEL], CopyMethod::Kernel, &[fixture.size], || {
        fixture.pinned()
    });
    single.h2d_and_d2h(
        [UP_PAGEABLE, DOWN_PAGEABLE],
        CopyMethod::CopyEngine,
        &fixture.curve,
        || span_of(&pageable),
    );
    single.h2d_and_d2h([UP_ENGINE, DOWN_ENGINE], ENGINE, &fixture.curve, || span_of(&pageable));
    single.fresh_pages(DOWN_FRESH, CopyMethod::CopyEngine);
    single.fresh_pages(DOWN_FRESH_ENGINE, ENGINE);
    single.other_pinned_kinds();
    single.in_place();
    single.bidirectional(|| span_of(&pageable));
    single.bidirectional_kernel();
    managed::run(fixture, runner);
    small::run(fixture, runner, || span_of(&pageable));
    runner.run(single.key(LATENCY_ZERO_COPY), &[latency::READ], |_| {
        latency::measure(fixture, fixture, fixture.pinned()?)
    });
    single.pinning();
    single.numa_nodes();
    if is_first {
        single.host_copies(Workers::near(probed.device), || span_of(&pageable));
    }
}

impl SingleGpu<'_, '_> {
    fn key(&self, case: &str) -> Key {
        Key::new(case, Some(self.fixture.index))
    }

    fn h2d_and_d2h(
        &self,
        cases: [&str; 2],
        method: CopyMethod,
        sizes: &[usize],
        host: impl Fn() -> CaseResult<Span>,
    ) {
        self.h2d_and_d2h_at(cases.map(|case| self.key(case)), method, sizes, host);
    }

    fn h2d_and_d2h_at(
        &self,
        keys: [Key; 2],
        method: CopyMethod,
        sizes: &[usize],
        host: impl Fn() -> CaseResult<Span>,
    ) {
        for (key, direction) in keys.into_iter().zip([Upload, Download]) {
            self.runner.run(key, sizes, |len| {
                let host = host()?;
                if direction == Download && host.access == Access::Pageable {
                    host.first(len)?.fill_on_cpu(0);
                }
                self.fixture
                    .measure(self.fixture.host_device_copy(method, direction, host, 0, len)?)
            });
        }
    }

    fn fresh_pages(&self, case: &str, method: CopyMethod) {
        let fixture = self.fixture;
        self.runner.run(self.key(case), &[fixture.size], |len| {
            let seed = fixture.fill(fixture.device(0).first(len)?)?;
            sampling::on_host(|| {
                // It comes from the allocator, as in a real program, so that the engine sees a
                // whole allocation.
                let mut fresh_pages = vec![0u32; len / 4];
                let host = Span {
                    address: fresh_pages.as_mut_ptr() as u64,
                    len,
                    access: Access::Pageable,
                };
                let download = fixture.host_device_copy(method, Download, host, 0, len)?;
                let time = timed(|| {
                    fixture
                        .enqueue(download, fixture.stream())
                        .and_then(|()| Ok(fixture.stream().synchronize()?))
                })?;
                fixture.verify(host, seed).map(|()| time)
            })
        });
    }

    fn other_pinned_kinds(&self) {
        let (size, runner) = (self.fixture.size, self.runner);
        let registered =
            |is_huge| HostMemory::pageable(size)?.with_huge_pages(is_huge)?.registered();
        let kinds: [(_, Source<'_, HostMemory>); 3] = [
            ([UP_WRITE_COMBINED, DOWN_WRITE_COMBINED], &|| {
                pin(size, CU_MEMHOSTALLOC_WRITECOMBINED, runner)
            }),
            ([UP_REGISTERED, DOWN_REGISTERED], &|| registered(false)),
            ([UP_HUGE_PAGE, DOWN_HUGE_PAGE], &|| registered(true)),
        ];
        for (cases, allocate) in kinds {
            let memory = LazyCell::new(allocate);
            self.h2d_and_d2h(cases, CopyMethod::CopyEngine, &[size], || span_of(&memory));
        }
    }

    /// Kernels that read or write memory where it is, and the copy within the device.
    fn in_place(&self) {
        let (fixture, runner) = (self.fixture, self.runner);
        let read = |span: Span| {
            let seed = fixture.fill(span)?;
            let check = |differs| {
                // SAFETY: the spans outlive the case, which waits for its stream.
                Ok(unsafe {
                    fixture.kernels.check(span.address, span.len, seed, differs, fixture.stream())
                }?)
            };
            let (times, differs) =
                fixture.with_kernel_result(|differs| fixture.timer().queued(|| check(differs)))?;
            ensure_correct(differs == 0).map(|()| times)
        };
        runner.run(self.key(UP_ZERO_COPY), &[fixture.size], |len| {
            read(fixture.pinned()?.first(len)?)
        });
        runner.run(self.key(DOWN_ZERO_COPY), &[fixture.size], |len| {
            let (span, seed) = (fixture.pinned()?.first(len)?, fastrand::u32(..));
            let times = fixture.timer().queued(|| {
                // SAFETY: the spans outlive the case, which waits for its stream.
                Ok(unsafe { fixture.kernels.fill(span.address, len, seed, fixture.stream()) }?)
            })?;
            ensure_correct(span.verify_on_cpu(seed)).map(|()| times)
        });
        runner.run(self.key(DEVICE_READ), &[fixture.device_size], |len| {
            read(fixture.device(0).first(len)?)
        });
        runner.run(self.key(DEVICE_COPY), &[fixture.device_size], |len| {
            fixture.measure(CopyOp {
                method: CopyMethod::CopyEngine,
                to: fixture.device(1).first(len)?,
                from: fixture.device(0).first(len)?,
            })
        });
    }

    fn bidirectional(&self, pageable: impl Fn() -> CaseResult<Span>) {
        let (fixture, size) = (self.fixture, self.fixture.size);
        let other_pinned = LazyCell::new(|| pin(size, 0, self.runner));
        let other_pageable = LazyCell::new(|| {
            HostMemory::pageable(size).inspect(|memory| memory.span.fill_on_cpu(0))
        });
        let pinned_pair = || Ok([fixture.pinned()?, span_of(&other_pinned)?]);
        let pageable_pair = || Ok([pageable()?, span_of(&other_pageable)?]);
        let kinds: [(_, _, Source<'_, [Span; 2]>); 3] = [
            ([BOTH_UP_PINNED, BOTH_DOWN_PINNED], CopyMethod::CopyEngine, &pinned_pair),
            ([BOTH_UP_PAGEABLE, BOTH_DOWN_PAGEABLE], CopyMethod::CopyEngine, &pageable_pair),
            ([BOTH_UP_ENGINE, BOTH_DOWN_ENGINE], ENGINE, &pageable_pair),
        ];
        for (cases, method, hosts) in kinds {
            let ways: [(Direction, Direction); 2] = [(Upload, Download), (Download, Upload)];
            for (case, (timed_way, other_way)) in cases.into_iter().zip(ways) {
                self.runner.run(self.key(case), &[size], |len| {
                    let [host, other] = hosts()?;
                    let load = fixture.host_device_copy(
                        method,
                        other_way,
                        other,
                        1,
                        len.min(other.len),
                    )?;
                    fixture.under_load(load, || {
                        fixture.measure(fixture.host_device_copy(method, timed_way, host, 0, len)?)
                    })
                });
            }
        }
    }

    fn bidirectional_kernel(&self) {
        /// Bytes that are copied again at once come from the CPU's cache, so PCIe limits the
        /// throughput and host memory does not. nvbandwidth does the same.
        const TIMES: usize = 4;
        let fixture = self.fixture;
        let size = (fixture.size - fixture.size % (32 * TIMES)).max(32 * TIMES);
        self.runner.run(self.key(BOTH_KERNEL), &[size], |len| {
            let half = len / TIMES / 2;
            let halves = |span: Span| {
                span.first(2 * half).map(|span| [0, half].map(|offset| span.part(offset, half)))
            };
            let (host, device) = (halves(fixture.pinned()?)?, halves(fixture.device(0))?);
            let seeds = [fixture.fill(host[0])?, fixture.fill(device[1])?];
            let copies =
                [[device[0].address, host[0].address], [host[1].address, device[1].address]];
            let times = fixture.timer().queued(|| {
                // SAFETY: the spans outlive the case, which waits for its stream.
                Ok(unsafe { fixture.kernels.copy_two(copies, half, TIMES, fixture.stream()) }?)
            })?;
            fixture
                .verify(device[0], seeds[0])
                .and(fixture.verify(host[1], seeds[1]))
                .map(|()| times)
        });
    }

    fn pinning(&self) {
        let size = [self.fixture.size.min(64 << 20)];
        self.runner.run(self.key(PIN_ALLOCATE), &size, |len| {
            sampling::on_host(|| timed(|| Ok(HostMemory::pinned(len, 0).map(drop)?)))
        });
        self.runner.run(self.key(PIN_REGISTER), &size, |len| {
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
        let nodes = NumaNode::all(&self.runner.probe.root.join("sys"));
        if nodes.len() < 2 {
            return [NUMA_UP, NUMA_DOWN].into_iter().for_each(|case| {
                self.runner.skip(case, Some(self.fixture.index), "it needs two NUMA nodes")
            });
        }
        let size = self.fixture.size.min(64 << 20);
        for node in nodes {
            let memory = LazyCell::new(|| HostMemory::pageable(size)?.on_node(&node)?.registered());
            let keys =
                [NUMA_UP, NUMA_DOWN].map(|case| Key { node: Some(node.id), ..self.key(case) });
            self.h2d_and_d2h_at(keys, CopyMethod::CopyEngine, &[size], || span_of(&memory));
        }
    }

    fn host_copies(&self, workers: &Workers, pageable: impl Fn() -> CaseResult<Span>) {
        let measure = |len, copy: &dyn Fn(*mut u8, *const u8) -> CaseResult| -> CaseResult<Times> {
            let (from, to) = (pageable()?.first(len)?, HostMemory::pageable(len)?);
            let seed = self.fixture.fill(from)?;
            to.span.fill_on_cpu(!seed);
            let times = sampling::on_host(|| {
                timed(|| copy(to.span.address as *mut u8, from.address as *const u8))
            })?;
            self.fixture.verify(to.span, seed).map(|()| times)
        };
        self.runner.run(Key::new(HOST_COPY, None), &[self.fixture.size], |len| {
            measure(len, &|to, from| {
                // SAFETY: both ranges are ours, and hold `len` bytes.
                if unsafe { workers.try_copy(to, from, len) } {
                    Ok(())
                } else {
                    cannot_run("it needs two cores")
                }
            })
        });
        self.runner.run(Key::new(HOST_COPY_ONE, None), &[self.fixture.size], |len| {
            measure(len, &|to, from| {
                // SAFETY: as above.
                unsafe { ptr::copy_nonoverlapping(from, std::hint::black_box(to), len) };
                Ok(())
            })
        });
    }
}
