//! One save, from the views of its arrays to the files on disk.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    slice,
    sync::{Mutex, OnceLock},
};

use busway::{
    Layout, Source,
    save::{self, Bytes, Destination, Snapshot, Tensor, Tensors, Writer, Writing},
};
use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    intern,
    prelude::*,
};

use crate::{
    dtypes,
    errors::exception,
    gpu::Gpu,
    progress::{Callbacks, INTERVAL},
    view::{self, View},
};

/// Equal for arrays that are tied, and so are stored once.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Memory(u64, Layout),
    /// The position of the first array that Python found to be the same.
    Position(usize),
}

/// An array that is stored.
struct Stored {
    position: usize,
    /// Its address, if busway can read it as it is.
    address: Option<u64>,
    layout: Layout,
    gpu: Option<usize>,
}

/// It reads its arrays through an `Arrays` of `_checkpoints/arrays.py`.
#[pyclass(frozen, module = "busway._native")]
pub struct Save {
    snapshot: Mutex<Option<(Snapshot, Reader)>>,
    writer: Mutex<Option<Writer>>,
    writing: OnceLock<Writing>,
    /// For each array, the number of the tensor that stores it.
    numbers: Vec<usize>,
    gpus: Vec<Option<usize>>,
    /// The bytes of all tensors.
    #[pyo3(get)]
    nbytes: usize,
}

/// The views of the exports, which may own DLPack capsules.
struct Views(#[expect(dead_code, reason = "it keeps the memory alive")] Vec<Option<View>>);

// SAFETY: a capsule's deleter may be called on any thread, and nothing else uses the views.
unsafe impl Send for Views {}

struct Reader {
    arrays: Py<PyAny>,
    stored: Vec<Stored>,
    _views: Views,
    temporary: Option<(Views, Py<PyAny>)>,
    progress: Option<Py<PyAny>>,
    callbacks: Callbacks,
}

/// Finds the arrays to store, and the number among those for each array.
fn find_stored(
    arrays: &Bound<'_, PyAny>,
    views: &[Option<View>],
) -> PyResult<(Vec<Stored>, Vec<usize>)> {
    let mut known =
        HashMap::with_capacity_and_hasher(views.len(), foldhash::fast::FixedState::default());
    let (mut stored, mut numbers) = (Vec::with_capacity(views.len()), Vec::new());
    for (position, view) in views.iter().enumerate() {
        let (identity, found) = match view {
            Some(View { address, layout, gpu, .. }) => {
                let identity = match layout.size() {
                    0 => Identity::Position(position),
                    _ => Identity::Memory(*address, layout.clone()),
                };
                let address = (gpu.is_none() || layout.is_contiguous()).then_some(*address);
                (identity, Stored { position, address, layout: layout.clone(), gpu: *gpu })
            }
            None => {
                let (dtype, shape, gpu, first): (String, Vec<usize>, _, _) = arrays
                    .call_method1(intern!(arrays.py(), "describe"), (position,))?
                    .extract()?;
                let layout =
                    Layout::row_major(dtypes::named(&dtype)?, &shape).map_err(exception)?;
                (Identity::Position(first), Stored { position, address: None, layout, gpu })
            }
        };
        numbers.push(*known.entry(identity).or_insert_with(|| {
            stored.push(found);
            stored.len() - 1
        }));
    }
    Ok((stored, numbers))
}

#[pymethods]
impl Save {
    #[new]
    fn new(
        arrays: &Bound<'_, PyAny>,
        path: PathBuf,
        is_folder: bool,
        max_shard_size: Option<usize>,
    ) -> PyResult<Self> {
        let py = arrays.py();
        let views = view::of_all(&arrays.getattr(intern!(py, "exports"))?.extract::<Vec<_>>()?)?;
        let (stored, numbers) = find_stored(arrays, &views)?;
        let mut sizes = BTreeMap::<usize, usize>::new();
        for Stored { gpu, layout, .. } in &stored {
            if let Some(gpu) = gpu {
                *sizes.entry(*gpu).or_default() += layout.size();
            }
        }
        let prepare = |(&number, &size): (&usize, &usize)| {
            let gpu = Gpu::get(py, number)?;
            let (start, len): (u64, u64) =
                arrays.call_method1(intern!(py, "spare_memory"), (number, size))?.extract()?;
            // SAFETY: `arrays` keeps that memory for this save, until it has ended.
            unsafe { save::Gpu::new(gpu.context, gpu.engine, start..start + len) }
                .map_err(exception)
        };
        let gpus = sizes.iter().map(prepare).collect::<PyResult<_>>()?;
        let tensor = |stored: &Stored| Tensor {
            layout: stored.layout.clone(),
            gpu: stored.gpu.and_then(|gpu| sizes.keys().position(|&number| number == gpu)),
        };
        let tensors = stored.iter().map(tensor).collect();
        let destination =
            if is_folder { Destination::Folder(path) } else { Destination::File(path) };
        let begin =
            || save::begin(destination, tensors, gpus, max_shard_size.unwrap_or(usize::MAX));
        let (snapshot, writer) = py.detach(begin).map_err(exception)?;
        let (gpus, nbytes) = (numbers.iter().map(|&it| stored[it].gpu).collect(), writer.size());
        let reader = Reader {
            arrays: arrays.clone().unbind(),
            stored,
            _views: Views(views),
            temporary: None,
            progress: None,
            callbacks: Callbacks::default(),
        };
        let (snapshot, writer) = (Mutex::new(Some((snapshot, reader))), Mutex::new(Some(writer)));
        Ok(Self { snapshot, writer, writing: OnceLock::new(), numbers, gpus, nbytes })
    }

    /// For each array, the number of the tensor that stores it. They count up from 0.
    fn numbers(&self) -> Vec<usize> {
        self.numbers.clone()
    }

    /// For each array, the GPU that it is read from.
    fn gpus(&self) -> Vec<Option<usize>> {
        self.gpus.clone()
    }

    /// Copies the arrays, which no queued work may still write. `progress` must see to it that `start` is called.
    fn take_snapshot(&self, py: Python<'_>, holds_all: bool, progress: Py<PyAny>) -> PyResult<()> {
        let (snapshot, mut reader) = take(&self.snapshot)?;
        reader.progress = Some(progress);
        let result = py.detach(|| snapshot.take(&mut reader, holds_all));
        reader.callbacks.finish_native(result)
    }

    fn start(&self, names: Vec<String>, metadata: BTreeMap<String, String>) -> PyResult<()> {
        let writing = take(&self.writer)?.start(names, metadata).map_err(exception)?;
        let _ = self.writing.set(writing);
        Ok(())
    }

    fn written(&self) -> u64 {
        self.writing.get().map_or(0, Writing::written)
    }

    /// Waits a moment, and says whether the save has ended. It raises the save's error.
    fn wait(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(writing) = self.writing.get() else { return Ok(true) };
        let result = py.detach(|| writing.wait(INTERVAL));
        Ok(result.transpose().map_err(exception)?.is_some())
    }

    /// Stops the save unless it is being committed, and returns when its draft is gone.
    fn cancel(&self, py: Python<'_>) {
        drop(take(&self.snapshot));
        let writer = take(&self.writer).ok();
        py.detach(|| {
            drop(writer);
            if let Some(writing) = self.writing.get() {
                writing.cancel();
                while writing.wait(INTERVAL).is_none() {}
            }
        });
    }
}

fn take<T>(slot: &Mutex<Option<T>>) -> PyResult<T> {
    let taken = slot.lock().ok().and_then(|mut slot| slot.take());
    taken.ok_or_else(|| PyRuntimeError::new_err("the save has been cancelled"))
}

/// # Safety
/// The array must stay valid for as long as the result is used.
unsafe fn bytes(address: u64, layout: &Layout, gpu: Option<usize>) -> busway::Result<Bytes> {
    if gpu.is_some() {
        return Ok(Bytes::Device(address));
    }
    // SAFETY: passed on from the caller.
    unsafe { Source::from_raw(address as _, layout, &layout.packed_row_major(layout.dtype())) }
        .map(Bytes::Host)
}

// SAFETY: `arrays` and the views keep the memory alive, `arrays` has waited for the queued work,
// and a temporary array is checked against the plan.
unsafe impl Tensors for Reader {
    fn direct(&mut self, number: usize) -> busway::Result<Option<Bytes>> {
        let Stored { address, layout, gpu, .. } = &self.stored[number];
        // SAFETY: as above.
        address.map(|address| unsafe { bytes(address, layout, *gpu) }).transpose()
    }

    fn temporary(&mut self, number: usize) -> busway::Result<Bytes> {
        let Self { arrays, stored, temporary, callbacks, .. } = self;
        let planned = &stored[number];
        callbacks.call(|py| {
            // The last one is freed first, so that only one exists at a time.
            *temporary = None;
            let export = arrays.bind(py).call_method1(intern!(py, "dense"), (planned.position,))?;
            let fits = |view: &View| {
                (view.gpu, view.layout.size()) == (planned.gpu, planned.layout.size())
                    && (view.gpu.is_none() || view.layout.is_contiguous())
            };
            let view = view::of_all(slice::from_ref(&export))?.remove(0).filter(fits);
            let view = view.ok_or_else(|| {
                PyRuntimeError::new_err("an array changed its size or place while it was saved")
            })?;
            // SAFETY: as above.
            let found = unsafe { bytes(view.address, &view.layout, view.gpu) };
            *temporary = Some((Views(vec![Some(view)]), export.unbind()));
            found.map_err(exception)
        })
    }

    fn report_progress(&mut self) -> busway::Result<()> {
        let progress = self.progress.as_ref();
        self.callbacks.report(|py| progress.map_or(Ok(()), |it| it.call0(py).map(drop)))
    }
}

#[pyclass(module = "busway._native")]
pub struct FolderLock(Option<save::FolderLock>);

#[pymethods]
impl FolderLock {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf) -> Self {
        Self(py.detach(|| save::FolderLock::new(&folder)))
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

#[pyfunction]
pub fn remove_abandoned_drafts(py: Python<'_>, folder: PathBuf) {
    py.detach(|| save::remove_abandoned_drafts(&folder));
}

#[pyfunction]
pub fn replace_file(py: Python<'_>, path: PathBuf, write: Py<PyAny>) -> PyResult<()> {
    let mut callbacks = Callbacks::default();
    let write = |new: &Path| callbacks.call(|py| write.call1(py, (new.as_os_str(),)).map(drop));
    let result = py.detach(|| save::replace_file(&path, write));
    callbacks.finish_native(result)
}

#[pyfunction]
pub fn empty_cache(py: Python<'_>) {
    py.detach(save::empty_cache);
}

#[pyfunction]
pub fn parse_size(text: &str) -> PyResult<u64> {
    let refuse = |error| PyValueError::new_err(format!("cannot read the size {text:?}: {error}"));
    text.parse::<busway_data::Bytes>().map(|bytes| bytes.0).map_err(refuse)
}
