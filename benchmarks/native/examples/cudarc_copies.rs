//! Copies as a cudarc program makes them.

use cudarc::driver::{CudaContext, DriverError};
use native_benchmarks::{serve, timed};

fn main() -> Result<(), DriverError> {
    let stream = CudaContext::new(0)?.default_stream();
    let mut sent = vec![0u8; 256 << 20];
    fastrand::fill(&mut sent);
    let mut device = stream.clone_htod(&sent)?;
    let mut returned = stream.clone_dtoh(&device)?;
    assert!(returned == sent);

    serve(|case, _| {
        timed(|| {
            match case {
                "up" => stream.memcpy_htod(&sent, &mut device),
                "down" => stream.memcpy_dtoh(&device, &mut returned),
                _ => panic!("no case is called {case}"),
            }
            .and_then(|()| stream.synchronize())
            .unwrap()
        })
    });
    assert!(returned == sent);
    Ok(())
}
