//! Uploads of packed arrays that go ahead of their use, and never hold the caller up.

use std::{
    sync::{
        Arc, OnceLock, PoisonError,
        mpsc::{Sender, channel},
    },
    thread,
};

use busway::{
    RawDeviceMemory,
    cuda::{Event, RelaxedCapture, StreamRef},
    host::BlockedSignals,
};
use pyo3::prelude::*;

use crate::{
    errors::{CudaError, exception},
    gpu::{self, Gpu},
    packed::Packed,
    target::Target,
};

pub type Errand = Box<dyn FnOnce() + Send>;

/// The upload's end, once it is on its stream.
type Landing = OnceLock<Result<Event, String>>;

/// An array on its way. Its memory belongs to the `home` stream, whose later work follows the upload
/// before that memory can be reused.
#[pyclass(frozen, module = "busway._native")]
pub struct Arrival {
    #[pyo3(get)]
    array: Py<PyAny>,
    #[pyo3(get)]
    home: Option<usize>,
    gpu: &'static Gpu,
    landing: Arc<Landing>,
    has_home_waited: OnceLock<()>,
}

#[pymethods]
impl Arrival {
    /// It goes on the `side` stream, after the work that `home` holds now.
    #[new]
    fn new(
        packed: &Packed,
        target: &Bound<'_, PyAny>,
        number: usize,
        home: Option<usize>,
        side: usize,
    ) -> PyResult<Self> {
        let gpu = Gpu::get(target.py(), number)?;
        // Only staging is worth a thread: the caller's launches would queue behind its calls to the driver.
        let courier = (!packed.bytes().is_pinned()).then(|| courier(&gpu.courier)).transpose()?;
        let (array, address) = packed.allocate(&Target::new(target)?, number)?;
        let vacated = gpu.mark(home.unwrap_or(side)).map_err(exception)?;
        let (bytes, landing) = (packed.bytes().clone(), Arc::<Landing>::default());
        // SAFETY: the array is held until a stream that owns it has waited for the landing. The adapter
        // vouches for the streams, and the context never ends.
        let send = move || unsafe {
            let (_current, _relaxed) = (gpu.context.enter()?, RelaxedCapture::enter()?);
            let (stream, landed) = (StreamRef::from_raw(side as _), Event::new(true)?);
            stream.wait_for(&vacated)?;
            let mut unpacker = gpu.unpacker.lock().unwrap_or_else(PoisonError::into_inner);
            unpacker.enqueue(&mut RawDeviceMemory::new(address, bytes.size()), &bytes, stream)?;
            landed.record(stream).inspect_err(|_| _ = stream.synchronize())?;
            Ok::<_, busway::Error>(landed)
        };
        let outcome = Outcome(landing.clone());
        let errand = move || outcome.tell(send().map_err(|error| error.to_string()));
        match courier {
            Some(courier) => drop(courier.send(Box::new(errand))),
            None => target.py().detach(errand),
        }
        Ok(Self { array: array.unbind(), home, gpu, landing, has_home_waited: OnceLock::new() })
    }

    /// Has the stream wait for the array, or without one, this thread.
    fn claim(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<()> {
        if stream == self.home && self.has_home_waited.get().is_some() {
            return Ok(());
        }
        gpu::count(py)?;
        let landing = self.landing.get().unwrap_or_else(|| py.detach(|| self.landing.wait()));
        let landed = landing.as_ref().map_err(|error| CudaError::new_err(error.clone()))?;
        let _current = self.gpu.context.enter().map_err(exception)?;
        match stream {
            // SAFETY: the adapter vouches for the stream.
            Some(stream) => unsafe { StreamRef::from_raw(stream as _) }.wait_for(landed),
            None => py.detach(|| landed.synchronize()),
        }
        .map_err(exception)?;
        if stream == self.home {
            let _ = self.has_home_waited.set(());
        }
        Ok(())
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        Python::try_attach(|py| self.claim(py, self.home).ok());
    }
}

/// Nobody waits for ever on an errand that panicked or never ran.
struct Outcome(Arc<Landing>);

impl Outcome {
    fn tell(self, result: Result<Event, String>) {
        let _ = self.0.set(result);
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        self.0.get_or_init(|| Err("busway's uploading thread has failed".to_owned()));
    }
}

fn courier(started: &OnceLock<Sender<Errand>>) -> PyResult<&Sender<Errand>> {
    if let Some(courier) = started.get() {
        return Ok(courier);
    }
    let ((courier, errands), _blocked) = (channel::<Errand>(), BlockedSignals::on_this_thread());
    let run = move || errands.into_iter().for_each(|errand| errand());
    thread::Builder::new().name("busway-ahead".to_owned()).spawn(run)?;
    Ok(started.get_or_init(|| courier))
}
