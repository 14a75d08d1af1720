//! An engine and a stream for each GPU, which last as long as the process.

use std::sync::{Mutex, OnceLock, mpsc::Sender};

use busway::{
    Engine, Unpacker,
    cuda::{self, Context, Device, PrimaryContext, RelaxedCapture, Stream, StreamRef},
    host::fork,
};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::errors::{CudaError, exception};

/// Work for a GPU's upload thread.
pub type Task = Box<dyn FnOnce() + Send>;

static GPUS: OnceLock<Vec<OnceLock<Gpu>>> = OnceLock::new();

pub struct Gpu {
    pub context: &'static PrimaryContext,
    pub engine: &'static Engine,
    pub unpacker: Mutex<Unpacker<'static>>,
    pub upload_thread: OnceLock<Sender<Task>>,
    /// The stream for frameworks that do not expose their own.
    stream: Stream<'static>,
}

/// Starts the driver if need be.
pub fn count(py: Python<'_>) -> PyResult<usize> {
    if fork::is_child() {
        return Err(CudaError::new_err(
            "CUDA does not work in a forked process. Copy in its parent, or spawn it instead",
        ));
    }
    if let Some(gpus) = GPUS.get() {
        return Ok(gpus.len());
    }
    let count = py.detach(Device::count).map_err(exception)?;
    fork::watch();
    Ok(GPUS.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect()).len())
}

impl Gpu {
    pub fn get(py: Python<'_>, number: usize) -> PyResult<&'static Self> {
        let count = count(py)?;
        let place = GPUS.get().and_then(|gpus| gpus.get(number)).ok_or_else(|| {
            PyValueError::new_err(format!(
                "there is no GPU {number}: this process sees {count}, numbered from 0"
            ))
        })?;
        if let Some(gpu) = place.get() {
            return Ok(gpu);
        }
        let start = || {
            let context = &*Box::leak(Box::new(PrimaryContext::retain(Device::get(number)?)?));
            let engine = &*Box::leak(Box::new(Engine::of_process(**context)?));
            let unpacker = Mutex::new(Unpacker::new(context, engine)?);
            let (upload_thread, stream) = (OnceLock::new(), Stream::new(context)?);
            Ok(Self { context, engine, unpacker, upload_thread, stream })
        };
        let started: busway::Result<_> = py.detach(start);
        started.map(|gpu| place.get_or_init(|| gpu)).map_err(exception)
    }

    /// Keeps the GIL: this does not wait, and getting the GIL back can take longer than a copy.
    pub fn record_event(&self, stream: usize) -> cuda::Result<cuda::Event> {
        let _current = self.context.enter()?;
        // SAFETY: the adapter guarantees the stream, and the context never ends.
        let (event, stream) =
            unsafe { (cuda::Event::new(true)?, StreamRef::from_raw(stream as _)) };
        event.record(stream).map(|()| event)
    }

    /// Runs `work` without the GIL, on the given stream or else our own.
    ///
    /// # Safety
    /// The stream must outlive the call.
    pub unsafe fn run<T: Send>(
        &self,
        py: Python<'_>,
        stream: Option<usize>,
        work: impl FnOnce(StreamRef<'_>) -> busway::Result<T> + Send,
    ) -> PyResult<T> {
        // SAFETY: passed on from the caller.
        py.detach(|| unsafe { self.on_stream(stream, work) }).map_err(exception)
    }

    /// As [`run`](Self::run), for a thread that does not hold the GIL.
    pub unsafe fn on_stream<T>(
        &self,
        stream: Option<usize>,
        work: impl FnOnce(StreamRef<'_>) -> busway::Result<T>,
    ) -> busway::Result<T> {
        // Another thread may be capturing a graph.
        let _relaxed = RelaxedCapture::enter()?;
        // SAFETY: passed on from the caller.
        work(stream.map_or(self.stream.handle(), |raw| unsafe { StreamRef::from_raw(raw as _) }))
    }
}

#[pyfunction]
pub fn check_gpu(py: Python<'_>, gpu: usize) -> PyResult<()> {
    Gpu::get(py, gpu).map(drop)
}

#[pyfunction]
pub fn parse_vram(text: &str) -> PyResult<u64> {
    let refuse = |error| PyValueError::new_err(format!("cannot read vram={text:?}: {error}"));
    busway_data::parse_vram(text).map(|bytes| bytes.0).map_err(refuse)
}

/// Returns the GPU of this thread's current context, or GPU 0.
#[pyfunction]
pub fn current_gpu(py: Python<'_>) -> PyResult<i32> {
    count(py)?;
    let device = Context::current().and_then(|context| context.map(Context::device).transpose());
    Ok(device.map_err(exception)?.map_or(0, Device::as_raw))
}

#[pyfunction]
pub fn own_stream(py: Python<'_>, gpu: usize) -> PyResult<usize> {
    Ok(Gpu::get(py, gpu)?.stream.handle().as_raw() as usize)
}

/// Waits for all of a GPU's streams.
#[pyfunction]
pub fn synchronize(py: Python<'_>, gpu: usize) -> PyResult<()> {
    let context = Gpu::get(py, gpu)?.context;
    py.detach(|| context.synchronize()).map_err(exception)
}

/// A CUDA event after the work that is now queued on a stream. Any thread can wait for it.
#[pyclass(frozen, module = "busway._native")]
pub struct Event(&'static Gpu, cuda::Event);

#[pymethods]
impl Event {
    #[new]
    fn new(py: Python<'_>, gpu: usize, stream: usize) -> PyResult<Self> {
        let gpu = Gpu::get(py, gpu)?;
        let _current = gpu.context.enter().map_err(exception)?;
        // SAFETY: the adapter guarantees the stream.
        if unsafe { StreamRef::from_raw(stream as _) }.is_capturing().map_err(exception)? {
            // A wait for the event would invalidate the capture.
            return Err(exception(busway::Error::Capturing));
        }
        gpu.record_event(stream).map(|event| Self(gpu, event)).map_err(exception)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let Self(gpu, event) = self;
        let _current = gpu.context.enter().map_err(exception)?;
        let _relaxed = RelaxedCapture::enter().map_err(exception)?;
        if event.is_complete() != Ok(true) {
            py.detach(|| event.synchronize()).map_err(exception)?;
        }
        Ok(())
    }
}
