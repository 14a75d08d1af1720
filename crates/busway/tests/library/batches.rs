//! Batches, and arrays that are gathered and narrowed, against plain loops.

use std::sync::Mutex;

use busway::{
    DeviceMemory, Download, Dtype, Engine, Error, Layout, RawDeviceMemory, Source, Upload,
    cuda::{DeviceBuffer, PinnedBuffer, PrimaryContext, Stream, StreamRef, call},
};
use half::{bf16, f16};
use proptest::prelude::*;
use test_support::{MIB, noise, on_gpu};

use crate::{check, lock_driver};

const FILLER: u8 = 0xEE;

fn part_sizes() -> impl Strategy<Value = Vec<usize>> {
    let mixed = prop_oneof![8 => 0..5000usize, 4 => 0..300_000usize, 1 => 0..12 * MIB];
    prop_oneof![
        prop::collection::vec(mixed, 0..40),
        prop::collection::vec(0..9000usize, 200..900),
        prop::collection::vec(0..45_000usize, 1..8),
        prop::collection::vec(100_000..900_000usize, 16..40),
    ]
}

/// Sends the parts to places with gaps between them, and fetches them back.
fn round_trip(
    context: &PrimaryContext,
    engine: &Engine,
    sizes: &[usize],
    bytes: &[u8],
    is_legacy: bool,
    around: impl Fn(&mut dyn FnMut() -> busway::Result<()>) -> bool,
) {
    let own = Stream::new(context).unwrap();
    let stream = if is_legacy { StreamRef::LEGACY } else { own.handle() };
    let mut expected = vec![FILLER; sizes.iter().map(|size| size + 32).sum()];
    let mut buffer = DeviceBuffer::new(context, expected.len()).unwrap();
    buffer.write(&expected).unwrap();
    let (mut places, mut sources, mut end) = (Vec::new(), Vec::new(), 0usize);
    for (index, &size) in sizes.iter().enumerate() {
        let (start, source) = (end.next_multiple_of(16) + index % 3 / 2, &bytes[index..][..size]);
        expected[start..][..size].copy_from_slice(source);
        // SAFETY: each is its own part of the buffer.
        places.push(unsafe { RawDeviceMemory::new(buffer.address() + start as u64, size) });
        sources.push(source);
        end = start + size + 1;
    }
    let upload = |(place, source)| Upload::new(place, Source::slice(source)).unwrap();
    let batch: Vec<_> = places.iter_mut().zip(sources.iter().copied()).map(upload).collect();
    if !around(&mut || engine.upload_all(&batch, stream)) {
        return;
    }
    let mut found = vec![0; expected.len()];
    buffer.read(&mut found).unwrap();
    assert!(found == expected, "wrong bytes went up");

    let mut returned: Vec<_> = sizes.iter().map(|size| vec![FILLER; size + 1]).collect();
    let mut batch: Vec<_> = returned
        .iter_mut()
        .zip(&places)
        .map(|(bytes, place)| Download::new(&mut bytes[..place.size()], place).unwrap())
        .collect();
    if around(&mut || engine.download_all(&mut batch, stream)) {
        let is_right =
            |(bytes, source): (&Vec<u8>, &[u8])| bytes.split_last() == Some((&FILLER, source));
        assert!(returned.iter().zip(sources).all(is_right), "wrong bytes came down");
    }
}

#[test]
fn every_part_of_any_batch_arrives_and_nothing_else_changes() {
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(1, 13 * MIB));
    let mut pinned = PinnedBuffer::new(&context, bytes.len()).unwrap();
    pinned.copy_from_slice(&bytes);
    check(96, (part_sizes(), any::<[bool; 2]>()), |(sizes, [is_pinned, is_legacy])| {
        let bytes = if is_pinned { &pinned[..] } else { &bytes };
        round_trip(&context, &engine, &sizes, bytes, is_legacy, |copy| {
            copy().map(|()| true).unwrap()
        });
    });
}

#[test]
fn a_failure_at_any_call_gives_the_right_bytes_or_an_error() {
    test_support::needs_test_driver();
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(2, 13 * MIB));
    let calls = prop::sample::select(vec![
        c"cu",
        c"cuMemcpy",
        c"cuLaunch",
        c"cuEvent",
        c"cuMemHost",
        c"cuStreamWait",
    ]);
    check(
        160,
        (part_sizes(), calls, 0..12u64, any::<bool>()),
        |(sizes, calls, skip, is_legacy)| {
            round_trip(&context, &engine, &sizes, &bytes, is_legacy, |copy| {
                test_support::fail_calls(calls, skip, 1);
                let result = copy();
                let has_failed = test_support::stop_failing() == 0;
                assert!(result.is_ok() || has_failed);
                result.is_ok()
            });
        },
    );
}

#[test]
fn small_parts_share_a_kernel_and_do_not_wait_for_the_stream() {
    test_support::needs_test_driver();
    let (_lock, context) = lock_driver();
    let (engine, stream) = (Engine::new(*context).unwrap(), Stream::new(&context).unwrap());
    let mut buffers: Vec<_> = (0..100).map(|_| DeviceBuffer::new(&context, 64).unwrap()).collect();
    let mut source = noise(3, 64);
    let batch: Vec<_> =
        buffers.iter_mut().map(|to| Upload::new(to, Source::slice(&source)).unwrap()).collect();
    test_support::hold_dmas(true);
    test_support::fail_calls(c"cuMemcpy", 0, 1);
    // SAFETY: the buffers outlive the wait below.
    let result = unsafe { engine.enqueue_uploads(&batch, stream.handle()) };
    let unused_failures = test_support::stop_failing();
    source.fill(0);
    test_support::hold_dmas(false);
    assert!(result.is_ok() && unused_failures == 1);
    engine.download(&mut source, &buffers[99], stream.handle()).unwrap();
    assert_eq!(source, noise(3, 64));
}

#[test]
fn medium_parts_share_a_call_only_where_that_is_safe() {
    use busway::cuda::sys::CUdevice_attribute as Attribute;
    test_support::needs_test_driver();
    let ((_lock, context), bytes) = (lock_driver(), noise(7, MIB));
    for (attribute, value, is_safe) in [
        (Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 0, false),
        (Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 10, false),
        (Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9, true),
    ] {
        test_support::set_attribute(attribute, value);
        let engine = Engine::new(*context).unwrap();
        for is_legacy in [false, true] {
            round_trip(&context, &engine, &[MIB / 4; 64], &bytes, is_legacy, |copy| {
                test_support::fail_calls(c"cuMemcpyBatchAsync", 1, 1);
                copy().unwrap();
                assert_eq!(test_support::stop_failing() == 0, is_safe);
                true
            });
        }
    }
}

#[test]
fn medium_parts_chain_with_other_batches_while_the_legacy_stream_is_busy() {
    static MAY_GO_ON: Mutex<()> = Mutex::new(());
    extern "C" fn block(_: *mut std::ffi::c_void) {
        drop(MAY_GO_ON.lock());
    }
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(9, MIB / 4));
    let new = |_| DeviceBuffer::new(&context, bytes.len()).unwrap();
    let (_current, mut buffers) = (context.enter().unwrap(), Vec::from_iter((0..72).map(new)));
    let upload = |to| Upload::new(to, Source::slice(&bytes)).unwrap();
    let parts = Vec::from_iter(buffers.iter_mut().map(upload));
    // The ring grows to its full size.
    (0..10).for_each(|_| engine.upload_all(&parts, StreamRef::LEGACY).unwrap());
    let blocked = MAY_GO_ON.lock();
    // SAFETY: the buffers outlive the wait below.
    unsafe {
        call!(cuLaunchHostFunc(std::ptr::null_mut(), Some(block), std::ptr::null_mut())).unwrap();
        for batch in [&parts[..4], &parts[4..68], &parts[68..]] {
            engine.enqueue_uploads(batch, StreamRef::LEGACY).unwrap();
        }
    }
    assert!(!StreamRef::LEGACY.is_idle().unwrap());
    drop(blocked);
    StreamRef::LEGACY.synchronize().unwrap();
}

#[test]
fn batched_dmas_keep_the_legacy_streams_order_against_a_blocking_stream() {
    extern "C" fn pause(_: *mut std::ffi::c_void) {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    const PART: usize = MIB / 4;
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(8, 64 * PART));
    let (_current, buffer) =
        (context.enter().unwrap(), DeviceBuffer::new(&context, bytes.len()).unwrap());
    let last = buffer.address() + 63 * PART as u64;
    let mut found = PinnedBuffer::new(&context, PART).unwrap();
    // SAFETY: the parts are apart, and everything outlives the waits.
    unsafe {
        let place = |at: usize| RawDeviceMemory::new(buffer.address() + (at * PART) as u64, PART);
        let mut places = Vec::from_iter((0..64).map(place));
        let upload = |(place, source)| Upload::new(place, Source::slice(source)).unwrap();
        let batch = Vec::from_iter(places.iter_mut().zip(bytes.chunks(PART)).map(upload));
        let blocking = busway::cuda::query!(|out| cuStreamCreate(out, 0)).unwrap();
        for _ in 0..5 {
            found.fill(0);
            call!(cuLaunchHostFunc(blocking, Some(pause), std::ptr::null_mut())).unwrap();
            call!(cuMemcpyHtoDAsync_v2(last, found.as_ptr().cast(), PART, blocking)).unwrap();
            engine.enqueue_uploads(&batch, StreamRef::LEGACY).unwrap();
            call!(cuMemcpyDtoHAsync_v2(found.as_mut_ptr().cast(), last, PART, blocking)).unwrap();
            call!(cuStreamSynchronize(blocking)).unwrap();
            assert!(found[..] == bytes[63 * PART..]);
        }
        found.fill(FILLER);
        call!(cuLaunchHostFunc(blocking, Some(pause), std::ptr::null_mut())).unwrap();
        call!(cuMemcpyHtoDAsync_v2(last, found.as_ptr().cast(), PART, blocking)).unwrap();
        let mut returned = vec![0; bytes.len()];
        let download = |(to, place)| Download::new(to, place).unwrap();
        let mut batch = Vec::from_iter(returned.chunks_mut(PART).zip(&places).map(download));
        engine.download_all(&mut batch, StreamRef::LEGACY).unwrap();
        assert!(returned[63 * PART..] == found[..]);
        call!(cuStreamDestroy_v2(blocking)).unwrap();
    }
}

#[test]
fn small_downloads_pin_only_a_small_buffer_which_outlives_a_reset() {
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(4, 4000));
    for is_last in [false, true] {
        let (mut buffer, mut found) = (DeviceBuffer::new(&context, 4000).unwrap(), vec![0u8; 4000]);
        buffer.write(&bytes).unwrap();
        let mut batch = [Download::new(&mut found, &buffer).unwrap()];
        assert!(!engine.holds_pinned_memory());
        engine.download_all(&mut batch, StreamRef::LEGACY).unwrap();
        assert!(found == bytes && engine.holds_pinned_memory());
        assert!(on_gpu() || test_support::pinned_bytes() == 128 << 10);
        drop(buffer);
        if !is_last {
            crate::reset_device();
        }
    }
    drop(engine);
    assert!(on_gpu() || test_support::pinned_bytes() == 0);
}

/// The offset of each element, row by row.
fn offsets(layout: &Layout) -> Vec<isize> {
    layout.shape().iter().zip(layout.strides()).fold(vec![0], |outer, (&len, &stride)| {
        outer
            .iter()
            .flat_map(|start| (0..len as isize).map(move |at| start + at * stride))
            .collect()
    })
}

/// Slices, reversals, broadcasts and transposes.
fn layouts() -> impl Strategy<Value = Layout> {
    let dtypes =
        prop::sample::select(vec![Dtype::U8, Dtype::F16, Dtype::F32, Dtype::I64, Dtype::C128]);
    let len = prop_oneof![1 => 0..2usize, 8 => 1..9usize, 4 => 50..90usize];
    let axes = prop::collection::vec((len, -2..=2isize, 0..2isize, any::<u8>()), 0..4);
    (dtypes, axes).prop_map(|(dtype, mut axes)| {
        let mut step = dtype.size() as isize;
        for (len, stride, padding, _) in &mut axes {
            (*stride, step) =
                (*stride * step, step * stride.abs().max(1) * (*len).max(1) as isize + *padding);
        }
        axes.sort_by_key(|axis| axis.3);
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().map(|axis| (axis.0, axis.1)).unzip();
        Layout::new(dtype, &shape, &strides).unwrap()
    })
}

#[test]
fn a_strided_array_arrives_packed_either_way() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    check(300, (layouts(), any::<bool>()), |(from, keeps_order)| {
        let (dtype, first) = (from.dtype(), -from.extent().start);
        let to = if keeps_order { from.packed(dtype) } else { from.packed_row_major(dtype) };
        let (data, mut expected) = (noise(4, from.extent().len()), vec![0; to.size()]);
        for (source, place) in offsets(&from).into_iter().zip(offsets(&to)) {
            expected[place as usize..][..dtype.size()]
                .copy_from_slice(&data[(first + source) as usize..][..dtype.size()]);
        }
        let source = Source::array(&data, first as usize, &from, &to).unwrap();
        assert!(uploaded(&context, &engine, source).unwrap() == expected);

        let (mut buffer, mut found) =
            (DeviceBuffer::new(&context, data.len()).unwrap(), vec![0; to.size()]);
        buffer.write(&data).unwrap();
        // SAFETY: both buffers hold their arrays.
        let part = unsafe {
            Download::from_raw(found.as_mut_ptr(), &to, buffer.ptr() + first as u64, &from)
        };
        engine.download_all(&mut [part.unwrap()], StreamRef::LEGACY).unwrap();
        assert!(found == expected);
    });
}

pub fn uploaded(
    context: &PrimaryContext,
    engine: &Engine,
    source: Source<'_>,
) -> busway::Result<Vec<u8>> {
    let (mut buffer, mut found) =
        (DeviceBuffer::new(context, source.size())?, vec![0; source.size()]);
    engine.upload_all(&[Upload::new(&mut buffer, source)?], StreamRef::LEGACY)?;
    buffer.read(&mut found)?;
    Ok(found)
}

#[test]
fn floats_round_and_integers_must_fit() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    let narrowed = |bytes: &[u8], from: Dtype, to| {
        let from = Layout::row_major(from, &[bytes.len() / from.size()]).unwrap();
        uploaded(&context, &engine, Source::array(bytes, 0, &from, &from.packed(to))?)
    };
    for len in [7, 3 * MIB + 1] {
        let bytes = noise(5, 4 * len + 1);
        let floats =
            bytes[1..].chunks(4).map(|value| f32::from_le_bytes(value.try_into().unwrap()));
        let halves: Vec<_> =
            floats.clone().flat_map(|value| f16::from_f32(value).to_le_bytes()).collect();
        let brains: Vec<_> = floats.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
        assert!(narrowed(&bytes[1..], Dtype::F32, Dtype::F16).unwrap() == halves);
        assert!(narrowed(&bytes[1..], Dtype::F32, Dtype::Bf16).unwrap() == brains);

        let mut wide: Vec<i64> = bytes[..len].iter().map(|&byte| byte.into()).collect();
        assert!(
            narrowed(bytemuck::cast_slice(&wide), Dtype::I64, Dtype::U8).unwrap() == bytes[..len]
        );
        for misfit in [256, -1] {
            wide[len - 1] = misfit;
            let result = narrowed(bytemuck::cast_slice(&wide), Dtype::I64, Dtype::U8);
            assert!(matches!(result, Err(Error::Overflow(Dtype::U8))));
        }
    }
    for to in [Dtype::F64, Dtype::I32, Dtype::F8E5m2] {
        assert!(matches!(narrowed(&[0; 8], Dtype::F32, to), Err(Error::Conversion { .. })));
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let (_lock, context) = lock_driver();
    let engine = Engine::new(*context).unwrap();
    let (mut buffer, mut bytes) = (DeviceBuffer::new(&context, 8).unwrap(), [0u8; 9]);
    assert!(Upload::new(&mut buffer, Source::slice(&bytes)).is_err());
    assert!(Download::new(&mut bytes, &buffer).is_err());
    assert!(Layout::row_major(Dtype::F32, &[1 << 40, 0, 1 << 40]).is_err());
    let backwards = Layout::new(Dtype::U8, &[9], &[-1]).unwrap();
    let array = |first, to: &Layout| Source::array(&bytes, first, &backwards, to).is_ok();
    let packed = backwards.packed(Dtype::U8);
    assert_eq!([7, 8, 9].map(|first| array(first, &packed)), [false, true, false]);
    assert!(!array(8, &backwards));

    // SAFETY: the engine must refuse it unread.
    let mut on_host = unsafe { RawDeviceMemory::new(bytes.as_ptr() as u64, 9) };
    let result = engine.upload_all(
        &[Upload::new(&mut on_host, Source::slice(&bytes)).unwrap()],
        StreamRef::LEGACY,
    );
    assert!(matches!(result, Err(Error::WrongDevice)));

    let (_current, stream) = (context.enter().unwrap(), Stream::new(&context).unwrap());
    let global = busway::cuda::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is alive, and the other pointer is to a local.
    unsafe {
        call!(cuStreamBeginCapture_v2(stream.handle().as_raw(), global)).unwrap();
        let result = engine.upload_all(
            &[Upload::new(&mut buffer, Source::slice(&[1u8])).unwrap()],
            stream.handle(),
        );
        call!(cuStreamEndCapture(stream.handle().as_raw(), &mut std::ptr::null_mut())).unwrap();
        assert!(matches!(result, Err(Error::Capturing)));
    }
}

#[test]
fn batches_that_follow_each_other_round_the_ring_stay_apart() {
    let (_lock, context) = lock_driver();
    let (engine, bytes) = (Engine::new(*context).unwrap(), noise(6, 41 * MIB));
    let streams = [Stream::new(&context).unwrap(), Stream::new(&context).unwrap()];
    let size = prop_oneof![3 => MIB..9 * MIB, 1 => 9 * MIB..40 * MIB];
    check(10, prop::collection::vec((size, 0..6usize), 12), |batches| {
        let send = |(index, &(size, stream)): (usize, &(usize, usize))| {
            let (mut buffer, source) =
                (DeviceBuffer::new(&context, size).unwrap(), &bytes[index..][..size]);
            let part = Upload::new(&mut buffer, Source::slice(source)).unwrap();
            // SAFETY: the buffers outlive the wait below.
            unsafe { engine.enqueue_uploads(&[part], streams[stream / 5].handle()) }.unwrap();
            (buffer, source)
        };
        let sent: Vec<_> = batches.iter().enumerate().map(send).collect();
        context.synchronize().unwrap();
        for (buffer, source) in sent {
            let mut found = vec![0; source.len()];
            buffer.read(&mut found).unwrap();
            assert!(found == source);
        }
    });
}
