//! 2D and 3D copies move exactly their rows, and those that the driver would refuse are left to it.

use std::ptr;

use CUmemorytype_enum as Memory;

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(boxes_of_linear_memory, "strided_copies" = 24).verified(),
    rule!(every_2d_copy, "strided_copies" = 6),
    rule!(boxes_of_arrays, "strided_copies" = 4).verified(),
    rule!(bad_strided_copies, "strided_copies" = 0, "strided" >= 3, "bad-range" = 1, "pinned" = 1),
    rule!(a_strided_copy_follows_earlier_work, "strided_copies" = 1),
];

/// A box within a volume. Each triple is bytes along a row, rows and slices.
#[derive(Clone, Copy)]
struct Place {
    origin: [usize; 3],
    size: [usize; 3],
}

impl Place {
    fn len(&self) -> usize {
        self.size.iter().product()
    }

    fn rows(self, [_, height, depth]: [usize; 3]) -> impl Iterator<Item = usize> {
        let Self { origin: [x, y, z], size: [pitch, rows, _] } = self;
        (0..height * depth)
            .map(move |row| ((z + row / height) * rows + y + row % height) * pitch + x)
    }
}

fn copy_box(
    extent: [usize; 3],
    (to, to_place): (&mut [u8], Place),
    (from, from_place): (&[u8], Place),
) {
    for (to_row, from_row) in to_place.rows(extent).zip(from_place.rows(extent)) {
        to[to_row..][..extent[0]].copy_from_slice(&from[from_row..][..extent[0]]);
    }
}

/// An address is a pointer or an array, by its kind.
fn shape(
    extent: [usize; 3],
    to: (Memory, usize, Place),
    from: (Memory, usize, Place),
) -> CUDA_MEMCPY3D {
    let mut shape = CUDA_MEMCPY3D::default();
    [shape.WidthInBytes, shape.Height, shape.Depth] = extent;
    (shape.dstMemoryType, shape.dstHost, shape.dstDevice, shape.dstArray) =
        (to.0, to.1 as _, to.1 as _, to.1 as _);
    (shape.srcMemoryType, shape.srcHost, shape.srcDevice, shape.srcArray) =
        (from.0, from.1 as _, from.1 as _, from.1 as _);
    [shape.dstXInBytes, shape.dstY, shape.dstZ] = to.2.origin;
    [shape.srcXInBytes, shape.srcY, shape.srcZ] = from.2.origin;
    [shape.dstPitch, shape.dstHeight, _] = to.2.size;
    [shape.srcPitch, shape.srcHeight, _] = from.2.size;
    shape
}

fn flat(shape: &CUDA_MEMCPY3D) -> CUDA_MEMCPY2D {
    macro_rules! with {
        ($($field:ident)*) => { CUDA_MEMCPY2D { $($field: shape.$field),* } };
    }
    with!(srcXInBytes srcY srcMemoryType srcHost srcDevice srcArray srcPitch dstXInBytes dstY
          dstMemoryType dstHost dstDevice dstArray dstPitch WidthInBytes Height)
}

fn padded(extent: [usize; 3], padding: [usize; 3]) -> Place {
    Place {
        origin: padding.map(|len| len / 2),
        size: [0, 1, 2].map(|axis| extent[axis] + padding[axis]),
    }
}

/// Uploads a box and downloads it again, and checks every byte around it too.
unsafe fn there_and_back(
    extent: [usize; 3],
    (host_kind, host): (Memory, Place),
    (device_kind, device): (Memory, Place),
    copy: impl Fn(&CUDA_MEMCPY3D) -> busway_cuda::Result<()>,
) {
    let (source, mut expected) = (noise(1, host.len()), vec![7; device.len()]);
    let address = device_memory(device.len());
    upload(address, &expected, LEGACY).unwrap();
    let on_device = (device_kind, address as usize, device);
    copy(&shape(extent, on_device, (host_kind, source.as_ptr() as usize, host))).unwrap();
    copy_box(extent, (&mut expected, device), (&source, host));
    assert_holds(address, &expected, LEGACY);

    let (mut returned, mut expected) = (vec![9; host.len()], vec![9; host.len()]);
    copy(&shape(extent, (host_kind, returned.as_mut_ptr() as usize, host), on_device)).unwrap();
    copy_box(extent, (&mut expected, host), (&source, host));
    assert!(returned == expected);
    call!(cuMemFree_v2(address)).unwrap();
}

const HOST: Memory = Memory::CU_MEMORYTYPE_HOST;
const DEVICE: Memory = Memory::CU_MEMORYTYPE_DEVICE;
const UNIFIED: Memory = Memory::CU_MEMORYTYPE_UNIFIED;

unsafe fn boxes_of_linear_memory() {
    start();
    let paddings = [([0; 3], [77, 3, 2]), ([130, 0, 2], [512, 0, 0]), ([0, 5, 0], [0; 3])];
    for extent in [[1101, 67, 70], [5 * MIB + 3, 1, 2], [61, 40_000, 2], [4096, 1, 1100]] {
        for (index, (host, device)) in paddings.into_iter().enumerate() {
            let kinds = if index == 1 { [UNIFIED; 2] } else { [HOST, DEVICE] };
            let copy = |shape: &_| match index {
                0 => call!(cuMemcpy3D_v2(shape)),
                _ => call!(cuMemcpy3DAsync_v2(shape, LEGACY)),
            };
            there_and_back(
                extent,
                (kinds[0], padded(extent, host)),
                (kinds[1], padded(extent, device)),
                copy,
            );
        }
    }
}

const IMAGE: [usize; 3] = [3000, 2000, 1];

unsafe fn every_2d_copy() {
    start();
    let (host, device) = (padded(IMAGE, [999, 4, 0]), padded(IMAGE, [72, 2, 0]));
    for function in 0..3 {
        there_and_back(IMAGE, (HOST, host), (DEVICE, device), |shape| match function {
            0 => call!(cuMemcpy2D_v2(&flat(shape))),
            1 => call!(cuMemcpy2DUnaligned_v2(&flat(shape))),
            _ => call!(cuMemcpy2DAsync_v2(&flat(shape), LEGACY)),
        });
    }
}

/// An array of pairs of floats, with a place in it.
unsafe fn array(extent: [usize; 3], padding: [usize; 3]) -> (Memory, usize, Place) {
    let place = padded(extent, padding);
    let descriptor = CUDA_ARRAY3D_DESCRIPTOR {
        Width: place.size[0] / 8,
        Height: place.size[1],
        Depth: if place.size[2] == 1 { 0 } else { place.size[2] },
        Format: CUarray_format::CU_AD_FORMAT_FLOAT,
        NumChannels: 2,
        Flags: 0,
    };
    let handle: CUarray = query!(|out| cuArray3DCreate_v2(out, &descriptor)).unwrap();
    (Memory::CU_MEMORYTYPE_ARRAY, handle as usize, place)
}

unsafe fn boxes_of_arrays() {
    start();
    for (extent, padding) in [(IMAGE, [16, 2, 0]), ([1112, 67, 70], [32, 4, 2])] {
        let (array, place) = (array(extent, padding), padded(extent, [0; 3]));
        let copy = |shape: CUDA_MEMCPY3D| match extent[2] {
            1 => call!(cuMemcpy2D_v2(&flat(&shape))).unwrap(),
            _ => call!(cuMemcpy3D_v2(&shape)).unwrap(),
        };
        let (bytes, mut returned) = (noise(1, place.len()), vec![0; place.len()]);
        copy(shape(extent, array, (HOST, bytes.as_ptr() as usize, place)));
        let linear = device_memory(place.len());
        copy(shape(extent, (DEVICE, linear as usize, place), array));
        assert_holds(linear, &bytes, LEGACY);
        copy(shape(extent, (HOST, returned.as_mut_ptr() as usize, place), array));
        assert!(returned == bytes);
    }
}

unsafe fn bad_strided_copies() {
    start();
    let place = padded(IMAGE, [0; 3]);
    let (device, bytes, other) =
        (device_memory(place.len()), noise(1, place.len()), vec![0; 2 * place.len()]);
    let pinned = pinned_memory(place.len(), 0);
    pinned.copy_from_slice(&bytes);
    let to = (DEVICE, device as usize, place);
    call!(cuMemcpy3D_v2(&shape(IMAGE, to, (HOST, pinned.as_ptr() as usize, place)))).unwrap();
    let from = (HOST, other.as_ptr() as usize, place);
    let (good, mut outside) = (shape(IMAGE, to, from), array(IMAGE, [0; 3]));
    outside.2.origin[1] = 1;
    for (what, bad) in [
        ("narrow source", CUDA_MEMCPY3D { srcPitch: 2999, ..good }),
        ("narrow destination", CUDA_MEMCPY3D { dstPitch: 2999, ..good }),
        ("past the end", CUDA_MEMCPY3D { dstPitch: 6000, ..good }),
        ("outside the array", shape(IMAGE, outside, from)),
        ("null source", CUDA_MEMCPY3D { srcHost: ptr::null(), ..good }),
        ("no rows", CUDA_MEMCPY3D { Height: 0, ..good }),
    ] {
        show(what, call!(cuMemcpy2D_v2(&flat(&bad))));
    }
    assert_holds(device, &bytes, LEGACY);
}

unsafe fn a_strided_copy_follows_earlier_work() {
    start();
    let (dense, sparse) = (padded(IMAGE, [0; 3]), padded(IMAGE, [100, 0, 0]));
    let (device, stream, bytes) =
        (device_memory(dense.len()), non_blocking_stream(), noise(1, sparse.len()));
    on_stream(stream, pause);
    upload(device, pinned_memory(dense.len(), 0), stream).unwrap();
    let copy =
        shape(IMAGE, (DEVICE, device as usize, dense), (HOST, bytes.as_ptr() as usize, sparse));
    call!(cuMemcpy2DAsync_v2(&flat(&copy), stream)).unwrap();
    let mut expected = vec![0; dense.len()];
    copy_box(IMAGE, (&mut expected, dense), (&bytes, sparse));
    assert_holds(device, &expected, stream);
}
