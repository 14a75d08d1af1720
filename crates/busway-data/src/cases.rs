//! The cases of `busway bench link`. Their names are saved, so one never changes its meaning.

/// A case's name and what it times.
pub type Case = (&'static str, &'static str);

macro_rules! cases {
    ($($constant:ident $name:literal $what:literal,)*) => {
        $(#[doc = $what] pub const $constant: &str = $name;)*

        pub const ALL: &[Case] = &[$(($name, $what)),*];
    };
}

cases! {
    UP_PINNED "up/pinned" "host-to-device (H2D) from cuMemHostAlloc memory, by the copy engine, at every size",
    DOWN_PINNED "down/pinned" "device-to-host (D2H) into cuMemHostAlloc memory, by the copy engine, at every size",
    UP_PAGEABLE "up/pageable" "from pageable memory, at every size",
    DOWN_PAGEABLE "down/pageable" "into pageable memory that has been touched, at every size",
    DOWN_FRESH "down/fresh" "into pageable memory that is newly allocated",
    UP_ENGINE "up/engine" "from pageable memory, as under busway run, at every size",
    DOWN_ENGINE "down/engine" "into touched memory, as under busway run, at every size",
    DOWN_FRESH_ENGINE "down/fresh-engine" "into new memory, as under busway run",
    UP_WRITE_COMBINED "up/write-combined" "from write-combined pinned memory",
    DOWN_WRITE_COMBINED "down/write-combined" "into write-combined pinned memory",
    UP_REGISTERED "up/registered" "from 4 KiB pages pinned by cuMemHostRegister",
    DOWN_REGISTERED "down/registered" "into 4 KiB pages pinned by cuMemHostRegister",
    UP_HUGE_PAGE "up/huge-page" "from registered 2 MiB pages",
    DOWN_HUGE_PAGE "down/huge-page" "into registered 2 MiB pages",
    UP_MANAGED_FAULT "up/managed-fault" "a kernel faults managed memory over to the GPU",
    DOWN_MANAGED_FAULT "down/managed-fault" "a thread faults managed memory back",
    UP_MANAGED_PREFETCH "up/managed-prefetch" "managed memory is prefetched to the GPU",
    DOWN_MANAGED_PREFETCH "down/managed-prefetch" "managed memory is prefetched back",
    UP_ZERO_COPY "up/zero-copy" "a kernel reads pinned memory in place",
    DOWN_ZERO_COPY "down/zero-copy" "a kernel writes pinned memory in place",
    UP_KERNEL "up/kernel" "a kernel copies from pinned memory",
    DOWN_KERNEL "down/kernel" "a kernel copies into pinned memory",
    BOTH_UP_PINNED "both/up/pinned" "up/pinned while D2H copies run",
    BOTH_DOWN_PINNED "both/down/pinned" "down/pinned while H2D copies run",
    BOTH_KERNEL "both/kernel" "one kernel copies half of the bytes H2D and half D2H, in lockstep",
    BOTH_UP_PAGEABLE "both/up/pageable" "up/pageable while another thread copies D2H",
    BOTH_DOWN_PAGEABLE "both/down/pageable" "down/pageable while another thread copies H2D",
    BOTH_UP_ENGINE "both/up/engine" "up/engine while another thread copies D2H",
    BOTH_DOWN_ENGINE "both/down/engine" "down/engine while another thread copies H2D",
    LATENCY_ZERO_COPY "latency/zero-copy" "one dependent read of pinned memory by a kernel",
    SMALL_LOOP "small/loop" "1,024 H2D copies of 4 KiB, a call for each",
    SMALL_BATCH "small/batch" "the same in one cuMemcpyBatchAsync call",
    SMALL_PACKED "small/packed" "the same gathered on the host, and sent as one",
    PIN_ALLOCATE "pin/allocate" "cuMemHostAlloc and cuMemFreeHost",
    PIN_REGISTER "pin/register" "cuMemHostRegister and cuMemHostUnregister, of touched pages",
    DEVICE_COPY "device/copy" "a copy within device memory; each byte is read and written",
    DEVICE_READ "device/read" "a kernel reads device memory",
    HOST_COPY "host/copy" "a copy within host memory, on all of busway's threads",
    HOST_COPY_ONE "host/copy-one-thread" "the same on one thread",
    NUMA_UP "numa/up" "H2D from each NUMA node",
    NUMA_DOWN "numa/down" "D2H into each NUMA node",
    PEER_DIRECT "peer/direct" "from each GPU to each other, with peer access",
    PEER_BOTH "peer/both" "the same while the other sends back",
    PEER_HOST "peer/through-host" "from each GPU to each other, without peer access",
    LATENCY_PEER "latency/peer" "one dependent read of another GPU's memory by a kernel",
    LATENCY_PEER_HOST "latency/peer-through-host" "a 4-byte copy to another GPU, without peer access",
    ALL_UP "all/up" "up/pinned while every other GPU copies H2D",
    ALL_DOWN "all/down" "down/pinned while every other GPU copies D2H",
}

/// Whether a case's result is a latency and not a throughput.
pub fn is_latency(case: &str) -> bool {
    case.starts_with("latency/")
}

pub fn is_pinned_copy(case: &str) -> bool {
    [UP_PINNED, DOWN_PINNED].contains(&case)
}
