//! No call of the library's invalidates a CUDA graph that is being captured.

use busway::{
    Download, Dtype, Engine, Error, Packed, Pipeline, Result, Source, Unpacker, Upload,
    cuda::{
        DeviceBuffer, PrimaryContext, Stream, StreamRef, call, query,
        sys::{CUgraph, CUstreamCaptureMode},
    },
};
use test_support::{MIB, noise};

use crate::lock_driver;

/// Makes every kind of copy on `stream` while `captured` is capturing, and gives their results.
fn during_capture(
    context: &PrimaryContext,
    captured: StreamRef<'_>,
    stream: StreamRef<'_>,
) -> Vec<Result<()>> {
    let (engine, bytes) = (Engine::new(**context).unwrap(), noise(1, 8 * MIB));
    let (mut buffer, mut host) = (DeviceBuffer::new(context, 8 * MIB).unwrap(), vec![0u8; 8 * MIB]);
    let (mut unpacker, mut pipeline) =
        (Unpacker::new(context, &engine).unwrap(), Pipeline::new(context).unwrap());
    let _current = context.enter().unwrap();
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is alive.
    unsafe { call!(cuStreamBeginCapture_v2(captured.as_raw(), mode)) }.unwrap();

    let mut results = Vec::new();
    for len in [64, 8 * MIB] {
        let (bytes, host) = (&bytes[..len], &mut host[..len]);
        results.push(engine.upload(&mut buffer, bytes, stream).map(drop).map_err(Error::from));
        results.push(engine.download(host, &buffer, stream).map(drop).map_err(Error::from));
        let upload = Upload::new(&mut buffer, Source::slice(bytes)).unwrap();
        results.push(engine.upload_all(&[upload], stream));
        results.push(engine.download_all(&mut [Download::new(host, &buffer).unwrap()], stream));
        let packed = Packed::new(&engine, &Source::slice(bytes), Dtype::F32).unwrap();
        results.push(unpacker.upload(&mut buffer, &packed, stream));
        results.push(pipeline.run([(bytes, host)], stream, |_| Ok(())));
    }
    drop((unpacker, pipeline));
    drop(engine);

    // SAFETY: as above.
    let graph: Result<CUgraph, _> =
        unsafe { query!(|out| cuStreamEndCapture(captured.as_raw(), out)) };
    graph.expect("the capture is intact");
    results
}

#[test]
fn a_capturing_stream_is_refused() {
    let (_lock, context) = lock_driver();
    let stream = Stream::new(&context).unwrap();
    let results = during_capture(&context, stream.handle(), stream.handle());
    assert!(results.iter().all(|result| matches!(result, Err(Error::Capturing))), "{results:?}");
}

#[test]
fn another_stream_copies_meanwhile() {
    let (_lock, context) = lock_driver();
    let [captured, stream] = [(); 2].map(|()| Stream::new(&context).unwrap());
    let results = during_capture(&context, captured.handle(), stream.handle());
    assert!(results.iter().all(Result::is_ok), "{results:?}");
}
