//! The bytes, pickles and tensors of a file from `torch.save`.

use std::{
    collections::hash_map::Entry,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    path::PathBuf,
    sync::Arc,
};

use busway::Layout;
use busway_tensors::{
    Axes, archive,
    file_tensor::{FileTensor, OpenFile},
    pickle,
};
use foldhash::HashMap;
use pyo3::{exceptions::*, prelude::*, pybacked::PyBackedStr, types::PyTuple};

use crate::{dtypes, errors::exception, load::StoredTensor};

#[pyfunction]
pub fn max_unshared_len(len: u64) -> u64 {
    pickle::max_unshared_len(len)
}

/// An open file, whose tensors Python's unpickler asks for.
#[pyclass(module = "busway._native")]
pub struct StoredFile {
    file: Arc<OpenFile>,
    /// The bytes of each storage, by its key.
    storages: HashMap<String, Range<u64>>,
    /// The position in `tensors` of each offset and layout.
    known: HashMap<(u64, Layout), usize>,
    #[pyo3(get)]
    tensors: Vec<Py<StoredTensor>>,
    /// Whether each tensor was saved from a GPU.
    #[pyo3(get)]
    were_on_gpu: Vec<bool>,
}

#[pymethods]
impl StoredFile {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        let file = py.detach(|| OpenFile::open(&path)).map_err(exception)?;
        let (storages, known, tensors, were_on_gpu) = Default::default();
        Ok(Self { file, storages, known, tensors, were_on_gpu })
    }

    fn bytes_at(&self, start: u64, len: u64) -> PyResult<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader_at(start)?.take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Raises `ValueError` unless a whole pickle starts there.
    fn pickle_at(&self, start: u64) -> PyResult<Vec<u8>> {
        let pickle = pickle::read(self.reader_at(start)?);
        pickle.map_err(|error| exception(error.in_file(&self.file.path)))
    }

    /// Adds the storages of a zip archive, and returns its pickle.
    fn open_archive(&mut self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let (pickle, storages) = py.detach(|| archive::open(&self.file)).map_err(exception)?;
        self.known.reserve(storages.len());
        self.storages.extend(storages);
        Ok(pickle)
    }

    fn add_storage(&mut self, key: String, start: u64, end: u64) {
        self.storages.insert(key, start..end);
    }

    /// Stands for PyTorch's `_rebuild_tensor_v2`, and gives tied tensors the same result.
    ///
    /// `storage` is "storage", a pair that starts with the dtype, the key and the device.
    /// `first` and `strides` count elements.
    #[pyo3(signature = (storage, first, shape, strides, _requires_grad=None, _hooks=None, lazy=None, /))]
    #[expect(clippy::too_many_arguments, reason = "the file gives them")]
    fn tensor(
        &mut self,
        storage: &Bound<'_, PyTuple>,
        first: u64,
        shape: &Bound<'_, PyTuple>,
        strides: &Bound<'_, PyTuple>,
        _requires_grad: Option<&Bound<'_, PyAny>>,
        _hooks: Option<&Bound<'_, PyAny>>,
        lazy: Option<HashMap<String, bool>>,
    ) -> PyResult<Py<StoredTensor>> {
        if lazy.is_some_and(|flags| flags.into_values().any(|is_set| is_set)) {
            return Err(PyNotImplementedError::new_err("a lazily conjugated or negated tensor"));
        }
        let text = |item: Bound<'_, PyAny>| item.extract::<PyBackedStr>();
        let dtype = dtypes::named(&text(storage.get_item(1)?.get_item(0)?)?)?;
        let (key, device) = (text(storage.get_item(2)?)?, text(storage.get_item(3)?)?);
        let bytes = self.storages.get(&*key).ok_or_else(|| PyKeyError::new_err(key.to_string()))?;
        let in_bytes = |stride: isize| stride.saturating_mul(dtype.size() as isize);
        let shape = shape.iter().map(|len| len.extract()).collect::<PyResult<Axes<usize>>>()?;
        let strides = strides.iter().map(|stride| stride.extract().map(in_bytes));
        let layout = Layout::new(dtype, &shape, &strides.collect::<PyResult<Axes<_>>>()?);
        let layout = layout.map_err(exception)?;
        let offset = bytes.start.saturating_add(first.saturating_mul(dtype.size() as u64));
        let tensor = FileTensor::new(self.file.clone(), offset, bytes.end, layout.clone());
        let tensor = StoredTensor(tensor.map_err(exception)?);
        let position = match self.known.entry((offset, layout)) {
            Entry::Occupied(tied) => *tied.get(),
            Entry::Vacant(new) => {
                self.tensors.push(Py::new(storage.py(), tensor)?);
                self.were_on_gpu.push(device != "cpu");
                *new.insert(self.tensors.len() - 1)
            }
        };
        Ok(self.tensors[position].clone_ref(storage.py()))
    }
}

impl StoredFile {
    /// The GIL keeps other threads from moving the file's position.
    fn reader_at(&self, start: u64) -> io::Result<impl Read> {
        let mut file = &self.file.file;
        file.seek(SeekFrom::Start(start.min(self.file.len)))?;
        Ok(file)
    }
}
