//! Asynchronous uploads of packed arrays, which prefetch them without blocking the caller.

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
    gpu::{self, Gpu, Task},
    packed::Packed,
    target::Target,
};

/// The event that follows the upload, or the error. It is set once the upload is queued.
type Completion = OnceLock<Result<Event, String>>;

/// An array that is being uploaded. Its memory belongs to the `owner` stream, which must wait for
/// the upload before that memory can be reused.
#[pyclass(frozen, module = "busway._native")]
pub struct PendingUpload {
    #[pyo3(get)]
    array: Py<PyAny>,
    #[pyo3(get)]
    owner: Option<usize>,
    gpu: &'static Gpu,
    completion: Arc<Completion>,
    has_owner_waited: OnceLock<()>,
}

#[pymethods]
impl PendingUpload {
    /// The upload runs on the `side` stream, after the work that is now queued on `owner`.
    #[new]
    fn new(
        packed: &Packed,
        target: &Bound<'_, PyAny>,
        number: usize,
        owner: Option<usize>,
        side: usize,
    ) -> PyResult<Self> {
        let gpu = Gpu::get(target.py(), number)?;
        // Only a staged upload needs the thread. A pinned one is queued faster here, where the
        // caller's launches do not contend with it for the driver.
        let upload_thread =
            (!packed.bytes().is_pinned()).then(|| upload_thread(&gpu.upload_thread)).transpose()?;
        let (array, address) = packed.allocate(&Target::new(target)?, number)?;
        let memory_free = gpu.record_event(owner.unwrap_or(side)).map_err(exception)?;
        let (bytes, completion) = (packed.bytes().clone(), Arc::<Completion>::default());
        // SAFETY: the array is held until a stream that owns it has waited for the completion. The adapter
        // guarantees the streams, and the context never ends.
        let send = move || unsafe {
            let (_current, _relaxed) = (gpu.context.enter()?, RelaxedCapture::enter()?);
            let (stream, done) = (StreamRef::from_raw(side as _), Event::new(true)?);
            stream.wait_for(&memory_free)?;
            let mut unpacker = gpu.unpacker.lock().unwrap_or_else(PoisonError::into_inner);
            unpacker.enqueue(&mut RawDeviceMemory::new(address, bytes.size()), &bytes, stream)?;
            done.record(stream).inspect_err(|_| _ = stream.synchronize())?;
            Ok::<_, busway::Error>(done)
        };
        let guard = CompletionGuard(completion.clone());
        let task = move || guard.complete(send().map_err(|error| error.to_string()));
        match upload_thread {
            Some(upload_thread) => drop(upload_thread.send(Box::new(task))),
            None => target.py().detach(task),
        }
        Ok(Self {
            array: array.unbind(),
            owner,
            gpu,
            completion,
            has_owner_waited: OnceLock::new(),
        })
    }

    /// Makes the stream wait for the upload. Without a stream, this thread waits.
    fn claim(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<()> {
        if stream == self.owner && self.has_owner_waited.get().is_some() {
            return Ok(());
        }
        gpu::count(py)?;
        let completion =
            self.completion.get().unwrap_or_else(|| py.detach(|| self.completion.wait()));
        let done = completion.as_ref().map_err(|error| CudaError::new_err(error.clone()))?;
        let _current = self.gpu.context.enter().map_err(exception)?;
        match stream {
            // SAFETY: the adapter guarantees the stream.
            Some(stream) => unsafe { StreamRef::from_raw(stream as _) }.wait_for(done),
            None => py.detach(|| done.synchronize()),
        }
        .map_err(exception)?;
        if stream == self.owner {
            let _ = self.has_owner_waited.set(());
        }
        Ok(())
    }
}

impl Drop for PendingUpload {
    fn drop(&mut self) {
        Python::try_attach(|py| self.claim(py, self.owner).ok());
    }
}

/// Sets an error on drop, so that nobody waits for ever on a task that panicked or never ran.
struct CompletionGuard(Arc<Completion>);

impl CompletionGuard {
    fn complete(self, result: Result<Event, String>) {
        let _ = self.0.set(result);
    }
}

impl Drop for CompletionGuard {
    fn drop(&mut self) {
        self.0.get_or_init(|| Err("busway's uploading thread has failed".to_owned()));
    }
}

fn upload_thread(started: &OnceLock<Sender<Task>>) -> PyResult<&Sender<Task>> {
    if let Some(upload_thread) = started.get() {
        return Ok(upload_thread);
    }
    let ((upload_thread, tasks), _blocked) = (channel::<Task>(), BlockedSignals::on_this_thread());
    let run = move || tasks.into_iter().for_each(|task| task());
    thread::Builder::new().name("busway-upload".to_owned()).spawn(run)?;
    Ok(started.get_or_init(|| upload_thread))
}
