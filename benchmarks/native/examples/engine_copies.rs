//! Uploads from Rust, of each kind of source in `benchmarks/untuned.py`, and a pinned one as the limit.

use busway::{
    Dtype, Engine, Layout, Source, Upload,
    cuda::{Device, DeviceBuffer, PinnedBuffer, PrimaryContext, StreamRef},
};
use native_benchmarks::{serve, timed};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let longest: usize = std::env::args().nth(1).ok_or("give the longest size")?.parse()?;
    let context = PrimaryContext::retain(Device::get(0)?)?;
    let (engine, mut bytes) = (Engine::new(*context)?, vec![0u8; 2 * longest + 1]);
    fastrand::fill(&mut bytes);
    let named = tempfile::NamedTempFile::new()?;
    std::fs::write(&named, &bytes[..longest])?;
    let (mut buffer, pinned) =
        (DeviceBuffer::new(&context, longest)?, PinnedBuffer::new(&context, longest)?);

    // As on the Python side, the ring has grown before anything is timed.
    engine.upload(&mut buffer, &bytes[..longest], StreamRef::LEGACY)?;

    serve(|case, len| {
        // The GPU takes some time to turn to another process.
        buffer.write(&pinned[..8]).unwrap();
        let (all, halves) = (
            Layout::row_major(Dtype::U8, &[len]).unwrap(),
            Layout::new(Dtype::I32, &[len / 4], &[8]).unwrap(),
        );
        let source = match case {
            "limit" => return timed(|| buffer.write(&pinned[..len]).unwrap()),
            "unaligned" => Ok(Source::slice(&bytes[1..][..len])),
            "strided" => Source::array(&bytes, 0, &halves, &halves.packed(Dtype::I32)),
            "file" => Source::file(named.as_file(), named.path(), 0, &all, Dtype::U8),
            _ => panic!("no case is called {case}"),
        };
        let batch = [Upload::new(&mut buffer, source.unwrap()).unwrap()];
        timed(|| engine.upload_all(&batch, StreamRef::LEGACY).unwrap())
    });
    Ok(())
}
