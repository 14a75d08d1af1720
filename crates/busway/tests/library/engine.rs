//! Seeded random copies through the engine.

use std::{sync::Mutex, thread};

use busway::{
    Bypass, Dtype, Engine, Packed, Route, Source,
    cuda::{Device, DeviceBuffer, Error, PinnedBuffer, PrimaryContext, Stream, StreamRef},
};
use proptest::prelude::*;
use test_support::{MIB, noise, on_gpu};

use crate::{check, lock_driver};

/// This wraps around the largest ring buffer more than twice.
const MAX_LEN: usize = 100 * MIB;
const MARGIN: usize = 4200;

#[derive(Debug, Clone, Copy)]
struct RoundTrip {
    len: usize,
    source_offset: usize,
    destination_offset: usize,
    is_fresh: bool,
    stream: usize,
}

fn round_trips() -> impl Strategy<Value = RoundTrip> {
    let near_a_boundary = (1..18usize, -2..=2isize)
        .prop_map(|(count, off)| (count * 2 * MIB).wrapping_add_signed(off));
    let len =
        prop_oneof![1 => 0..MIB, 3 => MIB..12 * MIB, 3 => near_a_boundary, 1 => 30 * MIB..MAX_LEN];
    (len, 0..MARGIN, 0..MARGIN, any::<bool>(), 0..3usize).prop_map(
        |(len, source_offset, destination_offset, is_fresh, stream)| RoundTrip {
            len,
            source_offset,
            destination_offset,
            is_fresh,
            stream,
        },
    )
}

impl RoundTrip {
    /// Checks the H2D and the D2H copy separately against the driver, so that two faults cannot
    /// cancel.
    fn make(self, context: &PrimaryContext, engine: &Engine, bytes: &[u8]) -> [Route; 2] {
        let own = Stream::new(context).unwrap();
        let stream = [StreamRef::LEGACY, StreamRef::PER_THREAD, own.handle()][self.stream];
        let source = &bytes[self.source_offset..][..self.len];
        let mut expected = vec![0xEE; self.len + MARGIN];
        let mut buffer = DeviceBuffer::new(context, expected.len()).unwrap();
        buffer.write(&expected).unwrap();

        let up = engine.upload(&mut buffer, source, stream).unwrap();
        let filler = if self.is_fresh { 0 } else { 0xEE };
        let mut destination = vec![filler; self.len + 2 * MARGIN];
        let down = engine
            .download(&mut destination[self.destination_offset..][..self.len], &buffer, stream)
            .unwrap();

        let (before, rest) = destination.split_at(self.destination_offset);
        assert!(rest[..self.len] == *source, "wrong bytes came down");
        assert!(
            before.iter().chain(&rest[self.len..]).all(|&byte| byte == filler),
            "the download overran"
        );
        let mut on_device = vec![0; expected.len()];
        buffer.read(&mut on_device).unwrap();
        expected[..self.len].copy_from_slice(source);
        assert!(on_device == expected, "wrong bytes went up");
        [up, down]
    }
}

#[test]
fn any_size_alignment_and_stream_arrives_whole() {
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(1, MAX_LEN + MARGIN));
    check(64, round_trips(), |trip| {
        let routes = trip.make(&context, &engine, &bytes);
        match trip.len {
            ..MIB => assert_eq!(routes, [Route::Driver(Bypass::Small); 2]),
            len if len >= 4 * MIB => assert_eq!(routes, [Route::Staged; 2]),
            _ => {}
        }
    });
}

#[test]
fn threads_share_an_engine() {
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(2, MAX_LEN + MARGIN));
    check(8, prop::collection::vec(round_trips(), 2..8), |round_trips| {
        thread::scope(|scope| {
            for trip in round_trips {
                let (context, engine, bytes) = (&context, &engine, &bytes);
                scope.spawn(move || trip.make(context, engine, bytes));
            }
        });
    });
}

#[test]
fn a_failure_at_any_call_falls_back_or_is_reported() {
    test_support::needs_test_driver();
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(3, MAX_LEN));
    let calls = prop::sample::select(vec![
        c"cu",
        c"cuMemcpy",
        c"cuEventRecord",
        c"cuEventCreate",
        c"cuEventQuery",
    ]);
    let fallbacks = Mutex::new(0);
    check(
        96,
        (4 * MIB..20 * MIB, 0..MIB, calls, 0..24u64, any::<bool>()),
        |(len, offset, calls, skip, is_upload)| {
            let source = &bytes[offset..][..len];
            let mut buffer = DeviceBuffer::new(&context, len).unwrap();
            let mut returned = vec![0; len];
            if !is_upload {
                buffer.write(source).unwrap();
            }
            test_support::fail_calls(calls, skip, 1);
            let route = match is_upload {
                true => engine.upload(&mut buffer, source, StreamRef::LEGACY),
                false => engine.download(&mut returned, &buffer, StreamRef::LEGACY),
            };
            test_support::stop_failing();
            // Only the first calls have no fallback: they enter the context, and rule out a capture.
            assert_eq!(route.is_err(), calls == c"cu" && skip < 2);
            if is_upload {
                buffer.read(&mut returned).unwrap();
            }
            assert!(route.is_err() || returned == source);
            assert_ne!(route, Ok(Route::Driver(Bypass::EngineBusy)), "a failure lost a ring");
            *fallbacks.lock().unwrap() += usize::from(route == Ok(Route::Driver(Bypass::Failure)));
        },
    );
    assert!(*fallbacks.lock().unwrap() > 20, "too few failures reached the engine");
}

#[test]
fn pinned_memory_goes_straight_to_the_driver() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    let mut pinned = PinnedBuffer::new(&context, 8 * MIB).unwrap();
    let mut buffer = DeviceBuffer::new(&context, 8 * MIB).unwrap();
    let bytes = noise(4, 8 * MIB);
    buffer.write(&bytes).unwrap();
    assert_eq!(
        engine.download(&mut pinned, &buffer, StreamRef::LEGACY),
        Ok(Route::Driver(Bypass::Pinned))
    );
    assert!(*pinned == *bytes);
    assert!(!engine.holds_pinned_memory());
}

#[test]
fn dropping_an_engine_returns_its_pinned_memory() {
    let (_lock, context) = lock_driver();
    let mut buffer = DeviceBuffer::new(&context, 8 * MIB).unwrap();
    let bytes = noise(5, 8 * MIB);
    // More engines than the process's budget could serve at once.
    for _ in 0..20 {
        let engine = Engine::new(*context).unwrap();
        assert_eq!(engine.upload(&mut buffer, &bytes, StreamRef::LEGACY), Ok(Route::Staged));
        assert!(
            on_gpu() || test_support::pinned_bytes() == 8 * MIB,
            "only what the copy needs is pinned"
        );
    }
    assert!(on_gpu() || test_support::pinned_bytes() == 0);
}

#[test]
fn an_engine_pins_again_after_a_device_reset() {
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(6, 8 * MIB));
    for _ in 0..2 {
        let mut buffer = DeviceBuffer::new(&context, bytes.len()).unwrap();
        assert_eq!(engine.upload(&mut buffer, &bytes, StreamRef::LEGACY), Ok(Route::Staged));
        assert!(engine.holds_pinned_memory());
        drop(buffer);
        crate::reset_device();
        assert!(!engine.holds_pinned_memory());
    }
}

#[test]
fn an_engine_and_what_it_packed_keep_their_context_alive() {
    let (_lock, context) = lock_driver();
    let (device, handle) = (Device::get(0).unwrap(), *context);
    let is_alive = || PrimaryContext::if_active(device).unwrap().is_some();
    let engine = Engine::new(handle).unwrap();
    drop(context);
    assert!(is_alive());
    let packed = Packed::new(&engine, &Source::slice(&noise(7, MIB)), Dtype::F32).unwrap();
    drop(engine);
    assert!(is_alive() && packed.is_pinned());
    drop(packed);
    assert!(!is_alive());
    assert_eq!(Engine::new(handle).err(), Some(Error::NotPrimary));
}
