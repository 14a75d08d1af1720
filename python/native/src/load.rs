//! Tensors in files, and reading them into a framework's arrays.

use std::{
    iter,
    ops::Range,
    panic,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
};

use busway::{
    Error, Layout,
    cuda::StreamRef,
    host::BlockedSignals,
    load::{self, Progress, Read},
};
use busway_tensors::{checkpoint::Checkpoint, file_tensor::FileTensor};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    dtypes::Narrowing, errors::exception, gpu::Gpu, progress::Callbacks, target::Target, view,
};

/// Fewer tensors than this are allocated in less time than a read in parts would lose.
const MIN_TO_OVERLAP: usize = 512;

/// This many tensors are allocated before the first one is read.
const FIRST_PART: usize = 128;

type Tensors<'py> = Vec<Bound<'py, StoredTensor>>;

/// A tensor that has not been read yet. It keeps its file open.
#[pyclass(frozen, module = "busway._native")]
pub struct StoredTensor(pub FileTensor);

#[pymethods]
impl StoredTensor {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.layout().shape())
    }

    #[getter]
    fn dtype(&self) -> &str {
        self.0.layout().dtype().name()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.layout().size()
    }

    fn block(&self, first: Vec<usize>, shape: Vec<usize>) -> PyResult<Self> {
        self.0.block(&first, &shape).map(Self).map_err(exception)
    }
}

type Opened = (Vec<String>, Vec<StoredTensor>, Option<String>);

/// Returns the names, the tensors, and the structure if `save` wrote one.
#[pyfunction]
pub fn open_safetensors(py: Python<'_>, path: PathBuf) -> PyResult<Opened> {
    let checkpoint = py.detach(|| Checkpoint::open(path)).map_err(exception)?;
    let structure = checkpoint.structure().map(str::to_owned);
    let tensors = checkpoint.into_tensors().map(|(name, tensor)| (name, StoredTensor(tensor)));
    let (names, tensors) = tensors.unzip();
    Ok((names, tensors, structure))
}

/// Reads each tensor into a new array, on the GPU or else on the host.
#[pyfunction]
pub fn read<'py>(
    tensors: Tensors<'py>,
    target: &Bound<'py, PyAny>,
    gpu: Option<usize>,
    stream: Option<usize>,
    narrowing: &Narrowing,
    progress: &Bound<'py, PyAny>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let target = Target::new(target)?;
    let mut sorted = Vec::from_iter(tensors.iter().map(|tensor| &tensor.get().0).enumerate());
    sorted.sort_by_key(|(_, tensor)| (Arc::as_ptr(tensor.file()), tensor.offset()));
    let (positions, tensors): (Vec<_>, Vec<_>) = sorted.into_iter().unzip();
    let packed = |from: &Layout| target.layout_for(from, narrowing.0.of(from.dtype()));
    let layouts: Vec<_> = tensors.iter().map(|tensor| packed(tensor.layout())).collect();
    let mut arrays = Vec::with_capacity(tensors.len());
    let mut allocate = |part: Range<usize>| {
        let (new, addresses) = target.allocate(gpu.unwrap_or(0), &layouts[part.clone()])?;
        arrays.extend(new);
        let read = |(at, address)| Read { tensor: tensors[at], address, layout: &layouts[at] };
        Ok(Vec::from_iter(part.zip(addresses).map(read)))
    };
    // On another thread, the per-thread stream would be another stream.
    let is_per_thread = stream == Some(StreamRef::PER_THREAD.as_raw() as usize);
    // SAFETY: the arrays have these layouts. They live until we return, and a framework that showed
    // us its stream reuses their memory only in that stream's order.
    unsafe {
        match gpu {
            Some(gpu) if tensors.len() >= MIN_TO_OVERLAP && !is_per_thread => {
                let load_len = layouts.iter().map(Layout::size).sum();
                let parts = doubling_parts(tensors.len()).map(allocate);
                read_while_allocating(parts, load_len, gpu, stream, progress)
            }
            _ => run(&allocate(0..tensors.len())?, gpu, stream, progress),
        }
    }?;
    let mut placed = Vec::from_iter(positions.into_iter().zip(arrays));
    placed.sort_by_key(|(position, _)| *position);
    Ok(placed.into_iter().map(|(_, array)| array).collect())
}

/// Divides `0..len`. The first part is short, since the link is idle until that is allocated.
fn doubling_parts(len: usize) -> impl Iterator<Item = Range<usize>> {
    let next = move |last: &Range<usize>| (last.end < len).then(|| last.end..len.min(2 * last.end));
    iter::successors(Some(0..len.min(FIRST_PART)), next)
}

/// Does the reads on another thread, while this one allocates the tensors of the next part.
unsafe fn read_while_allocating<'a>(
    parts: impl Iterator<Item = PyResult<Vec<Read<'a>>>>,
    load_len: usize,
    gpu_number: usize,
    stream: Option<usize>,
    progress: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let (py, gpu) = (progress.py(), Gpu::get(progress.py(), gpu_number)?);
    let ((part_sender, mut ready), (count_sender, counts)) = (mpsc::channel(), mpsc::channel());
    let read = {
        let ready = &mut ready;
        move || -> busway::Result<()> {
            let mut advance = |bytes| count_sender.send(bytes).map_err(|_| Error::Interrupted);
            while let Ok(first) = ready.recv() {
                // `read_to_gpu` has a fixed cost per call, so it gets all the parts that are ready.
                let reads = Vec::from_iter(iter::once(first).chain(ready.try_iter()).flatten());
                // SAFETY: passed on from the caller.
                unsafe { read_to_gpu(&reads, load_len, gpu, stream, &mut advance) }?;
            }
            Ok(())
        }
    };
    // This closure owns its ends of the channels, so an error in it stops the reads.
    let allocate_and_report = move || {
        for part in parts {
            let _ = part_sender.send(part?);
        }
        drop(part_sender);
        with_progress(progress, |advance| counts.into_iter().try_for_each(advance))
    };
    let (was_allocated, was_read) = thread::scope(|scope| {
        let blocked = BlockedSignals::on_this_thread();
        let reader = thread::Builder::new().name("busway-load".into()).spawn_scoped(scope, read);
        drop(blocked);
        (allocate_and_report(), py.detach(|| reader.ok().map(|reader| reader.join())))
    });
    let was_read = was_read.transpose().unwrap_or_else(|cause| panic::resume_unwind(cause));
    was_allocated?;
    match was_read {
        Some(result) => result.map_err(exception),
        // SAFETY: passed on from the caller. No thread could start, so all the reads are left.
        None => unsafe {
            run(&Vec::from_iter(ready.try_iter().flatten()), Some(gpu_number), stream, progress)
        },
    }
}

/// Reads each tensor into its export. Returns the positions of those that it cannot fill.
#[pyfunction]
pub fn read_into<'py>(
    tensors: Tensors<'py>,
    exports: Vec<Bound<'py, PyAny>>,
    gpu: Option<usize>,
    stream: Option<usize>,
    progress: &Bound<'py, PyAny>,
) -> PyResult<Vec<usize>> {
    let (views, mut reads, mut left) = (view::of_all(&exports)?, Vec::new(), Vec::new());
    for (position, (tensor, view)) in tensors.iter().zip(&views).enumerate() {
        let tensor = &tensor.get().0;
        match view.as_ref().filter(|it| it.gpu == gpu && load::can_fill(&it.layout, tensor)) {
            Some(view) => reads.push(Read { tensor, address: view.address, layout: &view.layout }),
            None => left.push(position),
        }
    }
    // SAFETY: as in `read`.
    unsafe { run(&reads, gpu, stream, progress) }.map(|()| left)
}

unsafe fn run(
    reads: &[Read<'_>],
    gpu: Option<usize>,
    stream: Option<usize>,
    progress: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let gpu = gpu.map(|number| Gpu::get(progress.py(), number)).transpose()?;
    let load_len = reads.iter().map(|read| read.layout.size()).sum();
    // SAFETY: passed on from the caller.
    with_progress(progress, |advance| unsafe {
        match gpu {
            None => load::read_all(reads, load_len, None, advance),
            Some(gpu) => read_to_gpu(reads, load_len, gpu, stream, advance),
        }
    })
}

/// Calls `work` without the GIL. Its byte counts are summed, and given to `progress` at intervals.
fn with_progress(
    progress: &Bound<'_, PyAny>,
    work: impl FnOnce(Progress<'_>) -> busway::Result<()> + Send,
) -> PyResult<()> {
    let (py, progress) = (progress.py(), progress.as_unbound());
    let (mut callbacks, mut unreported) = (Callbacks::default(), 0);
    let mut advance = |bytes| {
        unreported += bytes;
        callbacks.report(|py| progress.call1(py, (std::mem::take(&mut unreported),)).map(drop))
    };
    let result = py.detach(|| work(&mut advance));
    callbacks.finish_native(result)?;
    progress.call1(py, (unreported,)).map(drop)
}

/// On our own stream it also waits, since no framework knows of that one.
unsafe fn read_to_gpu(
    reads: &[Read<'_>],
    load_len: usize,
    gpu: &Gpu,
    stream: Option<usize>,
    progress: Progress<'_>,
) -> busway::Result<()> {
    // SAFETY: passed on from the caller, and the adapter guarantees the stream.
    unsafe {
        gpu.on_stream(stream, |on| {
            load::read_all(reads, load_len, Some((gpu.engine, on)), progress)?;
            let _current = gpu.context.enter()?;
            Ok(if stream.is_none() { on.synchronize() } else { Ok(()) }?)
        })
    }
}
