//! Times a buffer's H2D and D2H copies: pageable by the driver, pageable by the engine, and pinned.

use std::time::Instant;

use busway::{
    Engine, Route, Workers,
    cuda::{self, Device, DeviceBuffer, PinnedBuffer, PrimaryContext, StreamRef},
};
use busway_data::{
    Bytes, Nanos,
    round_trip::{CopyTimes, RoundTrip},
    stats::Timing,
};

use crate::error::Error;

const SIZE: usize = 256 << 20;
const TRIPS: usize = 5;

pub fn round_trip(gpu: usize) -> Result<RoundTrip, Error> {
    let device = Device::get(gpu)?;
    let context = PrimaryContext::retain(device)?;
    let len = SIZE.min(context.free_memory()? / 2);
    let engine = Engine::new(*context)?;
    let mut buffer = DeviceBuffer::new(&context, len)?;
    let mut pinned = PinnedBuffer::new(&context, len)?;
    let mut source = vec![0; len];
    fastrand::fill(&mut source);

    let [mut plain, mut staged, mut direct] = ["plain", "busway", "pinned"].map(Samples::new);
    let mut bypass = None;
    let mut note = |route| {
        if let Route::Driver(reason) = route {
            bypass = Some(reason.describe().to_owned());
        }
    };
    // The routes alternate, so that a change in the machine's load affects all alike.
    for _ in 0..=TRIPS {
        let mut returned = vec![0; len];
        plain.up(&mut source, |source| buffer.write(source))?;
        plain.down(&source, &mut returned, |returned| buffer.read(returned))?;

        let mut returned = vec![0; len];
        staged.up(&mut source, |source| {
            engine.upload(&mut buffer, source, StreamRef::LEGACY).map(&mut note)
        })?;
        staged.down(&source, &mut returned, |to| {
            engine.download(to, &buffer, StreamRef::LEGACY).map(&mut note)
        })?;

        pinned.copy_from_slice(&source);
        direct.up(&mut pinned, |source| buffer.write(source))?;
        source.copy_from_slice(&pinned);
        pinned.fill(0);
        direct.down(&source, &mut pinned, |returned| buffer.read(returned))?;
    }
    Ok(RoundTrip {
        gpu: device.name()?,
        bytes: Bytes(len as u64),
        threads: Workers::near(device).threads(),
        plain: plain.legs(),
        engine: staged.legs(),
        engine_bypass: bypass,
        pinned: direct.legs(),
    })
}

struct Samples {
    route: &'static str,
    up: Vec<Nanos>,
    down: Vec<Nanos>,
}

impl Samples {
    fn new(route: &'static str) -> Self {
        Self { route, up: Vec::new(), down: Vec::new() }
    }

    fn up(
        &mut self,
        source: &mut [u8],
        copy: impl FnOnce(&[u8]) -> cuda::Result<()>,
    ) -> Result<(), Error> {
        // Every page is changed, so that what an earlier trip left on the GPU cannot pass the
        // check.
        source.iter_mut().step_by(4096).for_each(|byte| *byte = byte.wrapping_add(1));
        self.up.push(timed(|| copy(source))?);
        Ok(())
    }

    fn down(
        &mut self,
        expected: &[u8],
        returned: &mut [u8],
        copy: impl FnOnce(&mut [u8]) -> cuda::Result<()>,
    ) -> Result<(), Error> {
        self.down.push(timed(|| copy(returned))?);
        if returned == expected { Ok(()) } else { Err(Error::Corrupted { route: self.route }) }
    }

    /// The first trip is the warm-up.
    fn legs(&self) -> CopyTimes {
        let [up, down] =
            [&self.up, &self.down].map(|times| Timing::of(&times[1..]).expect("there were trips"));
        CopyTimes { up, down }
    }
}

fn timed(work: impl FnOnce() -> cuda::Result<()>) -> cuda::Result<Nanos> {
    let started = Instant::now();
    work().map(|()| started.elapsed().into())
}
