//! Seeded random copies of every kind on several threads, each checked, in flat memory.
//! `BUSWAY_SOAK_SECONDS` sets how long (default 2).

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use crate::{
    gpu::*,
    rule::{Rule, TIME_LIMIT_SECONDS, rule},
};

pub const RULES: &[Rule] =
    &[rule!(soak, "uploads" >= 1, "downloads" >= 1, "host_copies" >= 1, "failure" = 0).verified()];

const THREADS: u64 = 3;
const ROUNDS: u32 = 4;
const MAX_LEN: usize = 48 * MIB;
/// Later rounds may allocate staging buffers that the first did not need.
const ALLOWED_GROWTH: usize = 48 * MIB;

struct Copier {
    random: fastrand::Rng,
    bytes: Vec<u8>,
    touched: Vec<u8>,
    pinned: &'static mut [u8],
    device: u64,
    streams: [usize; 4],
}

impl Copier {
    unsafe fn new(seed: u64) -> Self {
        let pinned = pinned_memory(MAX_LEN, 0);
        pinned.fill(1);
        let device = device_memory(MAX_LEN);
        upload(device, pinned, LEGACY).unwrap();
        call!(cuCtxSynchronize()).unwrap();
        let streams = [LEGACY, PER_THREAD, blocking_stream(), non_blocking_stream()]
            .map(|stream| stream as usize);
        Self {
            random: fastrand::Rng::with_seed(seed),
            bytes: noise(seed, MAX_LEN),
            touched: vec![1; MAX_LEN],
            pinned,
            device,
            streams,
        }
    }

    unsafe fn round_trip(&mut self) {
        let random = &mut self.random;
        let limit = MAX_LEN >> random.u32(..6);
        let len = random.usize(1..=limit);
        let [from, to, on_device] = [(); 3].map(|()| random.usize(..=MAX_LEN - len));
        let (source, device) = (&self.bytes[from..][..len], self.device + on_device as u64);
        let (pinned, stream) =
            (&mut self.pinned[to..][..len], self.streams[random.usize(..4)] as CUstream);

        if random.u8(..4) == 0 {
            pinned.copy_from_slice(source);
            upload(device, pinned, stream).unwrap();
        } else {
            upload(device, source, stream).unwrap();
        }
        let mut fresh = vec![0; len];
        let destination =
            if random.bool() { &mut fresh[..] } else { &mut self.touched[to..][..len] };
        if random.u8(..4) == 0 {
            download(pinned, device, stream).unwrap();
            call!(cuStreamSynchronize(stream)).unwrap();
            destination.copy_from_slice(pinned);
        } else {
            download(destination, device, stream).unwrap();
        }
        assert!(destination == source, "{len} bytes came back changed");
    }
}

fn resident_bytes() -> usize {
    fs::read_to_string("/proc/self/statm")
        .unwrap()
        .split(' ')
        .nth(1)
        .unwrap()
        .parse::<usize>()
        .unwrap()
        * 4096
}

unsafe fn soak() {
    let seconds: u32 =
        env::var("BUSWAY_SOAK_SECONDS").map_or(2, |seconds| seconds.parse().unwrap());
    libc::alarm(seconds + TIME_LIMIT_SECONDS);
    // Every large buffer is then fresh, and leaves nothing behind in the allocator.
    libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    start();
    let mut copiers: Vec<_> = (0..THREADS).map(|seed| Copier::new(seed)).collect();
    let resident = [(); ROUNDS as usize].map(|()| {
        let end = Instant::now() + Duration::from_secs(seconds.into()) / ROUNDS;
        thread::scope(|scope| {
            for copier in &mut copiers {
                scope.spawn(move || {
                    start();
                    (0..)
                        .take_while(|&trips| trips < 8 || Instant::now() < end)
                        .for_each(|_| copier.round_trip());
                });
            }
        });
        resident_bytes()
    });
    eprintln!("resident MiB after each quarter: {:?}", resident.map(|bytes| bytes / MIB));
    assert!(resident.iter().all(|&bytes| bytes <= resident[0] + ALLOWED_GROWTH));
}
