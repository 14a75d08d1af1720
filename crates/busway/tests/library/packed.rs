//! Packed arrays, unpacked by the CPU's decoder and by the kernel.

use busway::{
    Dtype, Engine, Error, Layout, Packed, RawDeviceMemory, Source, Unpacker,
    cuda::{DeviceBuffer, PrimaryContext, Stream, StreamRef},
};
use fastrand::Rng;
use proptest::{prelude::*, sample::select};
use test_support::{device_bytes, fail_calls, noise, on_gpu, pinned_bytes, stop_failing};

use crate::{check, lock_driver};

const MIB: usize = 1 << 20;

fn normal(random: &mut Rng) -> f32 {
    0.02 * (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
}

fn elements(width: usize, count: usize, mut next: impl FnMut() -> u64) -> Vec<u8> {
    (0..count).flat_map(|_| next().to_le_bytes().into_iter().take(width)).collect()
}

/// Stretches of every kind of block, which end anywhere.
pub fn mixture(dtype: Dtype, len: usize, seed: u64) -> Vec<u8> {
    let (mut random, width, mut bytes) = (Rng::with_seed(seed), dtype.size().min(8), Vec::new());
    while bytes.len() < len {
        let (kind, any, count) = (random.u8(..7), random.u64(..), random.usize(1..100_000 / width));
        let density = [1.0, 1.0, 0.76, 0.5, 0.01, 0.0][random.usize(..6)];
        bytes.extend(elements(width, count, || match kind {
            _ if random.f32() >= density => 0,
            0 => random.u64(..),
            1 => any,
            2 => random.i8(..) as u64,
            3 => (u64::from(normal(&mut random).to_bits()) << 32) >> (64 - 8 * width),
            // So skewed that its codes would be too long, and then with every byte.
            4 => random.u64(..).trailing_zeros().into(),
            5 if random.u8(..20) > 0 => any & 0xff,
            5 => random.u8(..).into(),
            // NaNs with payloads, and the extremes of integers.
            _ => !(random.u64(..64) ^ u64::from(random.bool()) << (8 * width - 1)),
        }));
    }
    bytes.truncate(len / dtype.size() * dtype.size());
    bytes
}

#[track_caller]
fn assert_unpacks(
    context: &PrimaryContext,
    unpacker: &mut Unpacker,
    packed: &Packed,
    expected: &[u8],
    skip: usize,
) {
    let mut on_cpu = vec![0x55; expected.len()];
    packed.unpack_into(&mut on_cpu);
    assert!(on_cpu == expected, "the CPU's decoder differs");

    let mut found = vec![0xAAu8; skip + expected.len() + 9];
    let (mut buffer, stream) =
        (DeviceBuffer::new(context, found.len()).unwrap(), Stream::new(context).unwrap());
    buffer.write(&found).unwrap();
    // SAFETY: the range is inside the buffer.
    let mut place = unsafe { RawDeviceMemory::new(buffer.ptr() + skip as u64, expected.len()) };
    unpacker.upload(&mut place, packed, stream.handle()).unwrap();
    buffer.read(&mut found).unwrap();
    assert!(found == [&vec![0xAA; skip], expected, &[0xAA; 9]].concat(), "the kernel differs");
}

#[test]
fn any_bits_of_any_type_come_back() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    let unpacker = std::cell::RefCell::new(Unpacker::new(&context, &engine).unwrap());
    let dtypes = prop_oneof![
        select(Dtype::ALL),
        select(&[Dtype::Bf16, Dtype::F32, Dtype::I64, Dtype::Bool])
    ];
    let lens = prop_oneof![0..300usize, 32_700..32_900usize, 0..MIB];
    check(
        500,
        (dtypes, lens, any::<u64>(), select(&[0usize, 0, 1, 4])),
        |(dtype, len, seed, skip)| {
            let bytes = mixture(dtype, len, seed);
            let packed = Packed::new(&engine, &Source::slice(&bytes), dtype).unwrap();
            assert!(packed.packed_size() <= bytes.len());
            assert_unpacks(&context, &mut unpacker.borrow_mut(), &packed, &bytes, skip);
        },
    );
}

#[test]
fn each_kind_of_data_shrinks_as_far_as_it_should_and_comes_back() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    type Next = fn(&mut Rng) -> u64;
    let cases: [(Dtype, Next, f64); 10] = [
        (Dtype::Bf16, |random| u64::from(normal(random).to_bits() >> 16), 1.48),
        (Dtype::F16, |random| half::f16::from_f32(normal(random)).to_bits().into(), 1.16),
        // A bfloat16 weight that was converted has three zero bits.
        (Dtype::F16, |random| u64::from(half::f16::from_f32(normal(random)).to_bits() & !7), 1.45),
        (Dtype::I8, |random| (normal(random) * 1500.0) as i8 as u64, 1.1),
        (Dtype::F32, |random| normal(random).to_bits().into(), 1.19),
        (
            Dtype::F32,
            |random| u64::from(random.u8(..10) == 0) * u64::from(normal(random).to_bits()),
            9.0,
        ),
        (Dtype::Bool, |random| random.bool().into(), 7.9),
        (Dtype::I32, |random| random.i8(..) as u64, 3.95),
        (Dtype::I64, |random| random.u8(..).into(), 7.9),
        (Dtype::F32, |random| random.u64(..), 1.0),
    ];
    for (dtype, next, least) in cases {
        let mut random = Rng::with_seed(1);
        let bytes = elements(dtype.size(), MIB / dtype.size(), || next(&mut random));
        let packed = Packed::new(&engine, &Source::slice(&bytes), dtype).unwrap();
        let ratio = packed.size() as f64 / packed.packed_size() as f64;
        assert!(ratio >= least, "{dtype} shrank {ratio:.3} times, not {least}");
        let mut unpacker = Unpacker::new(&context, &engine).unwrap();
        assert_unpacks(&context, &mut unpacker, &packed, &bytes, 0);
    }
}

#[test]
fn raw_and_packed_chunks_arrive_whether_or_not_they_can_be_pinned() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    let some = mixture(Dtype::Bf16, 3 * MIB + 2, 5);
    let bytes = [some.repeat(5), noise(1, 50 * MIB), some.repeat(23)].concat();
    for can_pin in [true, false].into_iter().filter(|&can_pin| can_pin || !on_gpu()) {
        let _ = can_pin || fail_calls(c"cuMemHostRegister", 0, 1) == 0;
        let packed = Packed::new(&engine, &Source::slice(&bytes), Dtype::Bf16).unwrap();
        assert!(packed.is_pinned() == can_pin && packed.packed_size() < bytes.len() - 20 * MIB);
        assert_unpacks(
            &context,
            &mut Unpacker::new(&context, &engine).unwrap(),
            &packed,
            &bytes,
            0,
        );
    }
}

#[test]
fn queued_uploads_share_the_slots_and_outlive_their_arrays() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    let mut unpacker = Unpacker::new(&context, &engine).unwrap();
    let streams = [(); 2].map(|()| Stream::new(&context).unwrap());
    let all = Vec::from_iter((0..40).map(|seed| mixture(Dtype::F32, MIB / 2, seed)));
    let packed =
        all.iter().map(|bytes| Packed::new(&engine, &Source::slice(bytes), Dtype::F32).unwrap());
    let (packed, mut buffers) = (
        Vec::from_iter(packed),
        Vec::from_iter(all.iter().map(|_| DeviceBuffer::new(&context, MIB / 2).unwrap())),
    );
    for ((packed, buffer), stream) in packed.iter().zip(&mut buffers).zip(streams.iter().cycle()) {
        // SAFETY: the buffers and the context outlive the waits below.
        unsafe { unpacker.enqueue(buffer, packed, stream.handle()) }.unwrap();
    }
    drop((packed, unpacker));
    let _current = context.enter().unwrap();
    streams.iter().for_each(|stream| stream.handle().synchronize().unwrap());
    for (buffer, expected) in buffers.iter().zip(all) {
        let mut found = vec![0; MIB / 2];
        buffer.read(&mut found).unwrap();
        assert!(found == expected);
    }
}

#[test]
fn a_source_is_gathered_and_narrowed_first() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    let (wide, layout) =
        (Vec::from_iter(0..200_000i64), Layout::new(Dtype::I64, &[100_000], &[16]).unwrap());
    let pack = |dtype| {
        Packed::new(&engine, &Source::array(&wide, 0, &layout, &layout.packed(dtype))?, dtype)
    };
    let mut found = vec![0i32; 100_000];
    pack(Dtype::I32).unwrap().unpack_into(&mut found);
    assert!(found.into_iter().eq((0..200_000).step_by(2)));
    assert!(matches!(pack(Dtype::I16), Err(Error::Overflow(Dtype::I16))));
    assert!(matches!(
        Packed::new(&engine, &Source::slice(&[0u8; 7]), Dtype::F32),
        Err(Error::Layout(_))
    ));
}

#[test]
fn a_failure_of_any_call_is_reported_and_leaks_nothing() {
    test_support::needs_test_driver();
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), mixture(Dtype::Bf16, MIB, 9));
    let mut buffer = DeviceBuffer::new(&context, bytes.len()).unwrap();
    let before = (pinned_bytes(), device_bytes());
    for call in 0.. {
        let packed = Packed::new(&engine, &Source::slice(&bytes), Dtype::Bf16).unwrap();
        let mut unpacker = Unpacker::new(&context, &engine).unwrap();
        fail_calls(c"cu", call, 1);
        let sent = unpacker.upload(&mut buffer, &packed, StreamRef::LEGACY);
        if stop_failing() == 1 {
            assert!(sent.is_ok() && call > 10);
            break;
        }
        assert!(sent.is_err(), "call {call} failed unnoticed");
        assert_unpacks(&context, &mut unpacker, &packed, &bytes, 0);
    }
    assert_eq!((pinned_bytes(), device_bytes()), before);
}
