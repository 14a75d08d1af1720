//! The header of a safetensors file and the index of a sharded model, from a file or a download.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use safetensors::{Dtype as Stored, tensor::Metadata};
use serde::Deserialize;

use crate::{Dtype, Error, Layout, Result};

/// The format's own limit on a header, which serves for an index too.
const MAX_JSON_LEN: u64 = 100_000_000;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It holds the reason, as a sentence about "it".
    #[error("{0}")]
    Corrupt(String),
}

fn corrupt(reason: impl Into<String>) -> ReadError {
    ReadError::Corrupt(reason.into())
}

#[derive(Debug)]
pub struct Header {
    /// In the order in which they are stored.
    pub tensors: Vec<TensorInfo>,
    /// The length that the whole file must have.
    pub file_len: u64,
}

#[derive(Debug)]
pub struct TensorInfo {
    pub name: String,
    /// As the file gives it, which counts each element of less than a byte.
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
    /// In bytes.
    pub size: usize,
    dtype: Stored,
}

impl Header {
    /// Reads from the start of a file, and no further than its header.
    pub fn read(mut file: impl Read) -> Result<Self, ReadError> {
        let mut take = |len| {
            let mut bytes = Vec::new();
            file.by_ref().take(len).read_to_end(&mut bytes).map(|_| bytes)
        };
        let start: [u8; 8] = take(8)?.try_into().unwrap_or_default();
        let len = match u64::from_le_bytes(start) {
            _ if &start == b"version " => Err("it is a Git LFS pointer. Run `git lfs pull`"),
            len @ 2..=MAX_JSON_LEN => Ok(len),
            _ => Err("it is not a safetensors file, or its header is over 100 MB"),
        };
        let len = len.map_err(corrupt)?;
        let json = take(len)?;
        if (json.len() as u64) < len {
            return Err(corrupt("it ends inside its header. Fetch it again"));
        }
        let metadata: Metadata = serde_json::from_slice(&json)
            .map_err(|error| corrupt(format!("its header is damaged ({error}). Fetch it again")))?;
        let after_header = |offset: usize| (8 + len).saturating_add(offset as u64);
        let mut tensors: Vec<_> = (metadata.tensors().into_iter())
            .map(|(name, info)| TensorInfo {
                name,
                shape: info.shape.clone(),
                offset: after_header(info.data_offsets.0),
                size: info.data_offsets.1 - info.data_offsets.0,
                dtype: info.dtype,
            })
            .collect();
        tensors.sort_by(|a, b| (a.offset, &a.name).cmp(&(b.offset, &b.name)));
        Ok(Self { tensors, file_len: after_header(metadata.data_len()) })
    }
}

/// Reads a `.safetensors.index.json`, which gives the name of each tensor's file.
pub fn read_index(file: impl Read) -> Result<BTreeMap<String, String>, ReadError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut file = file.take(MAX_JSON_LEN + 1);
    let text = io::read_to_string(encoding_rs_io::DecodeReaderBytes::new(&mut file));
    if file.limit() == 0 {
        return Err(corrupt("an index may have 100 MB at most"));
    }
    let index: Index = serde_json::from_str(text?.trim_start_matches('\u{feff}'))
        .map_err(|error| corrupt(format!("it is not an index of safetensors files ({error})")))?;
    Ok(index.weight_map)
}

impl TensorInfo {
    /// As frameworks hold it.
    pub fn layout(&self) -> Result<Layout> {
        let (stored, mut shape) = (self.dtype, self.shape.clone());
        let dtype = match (stored, shape.last_mut()) {
            (Stored::BOOL, _) => Dtype::Bool,
            (Stored::I8, _) => Dtype::I8,
            (Stored::I16, _) => Dtype::I16,
            (Stored::I32, _) => Dtype::I32,
            (Stored::I64, _) => Dtype::I64,
            (Stored::U8, _) => Dtype::U8,
            (Stored::U16, _) => Dtype::U16,
            (Stored::U32, _) => Dtype::U32,
            (Stored::U64, _) => Dtype::U64,
            (Stored::F16, _) => Dtype::F16,
            (Stored::BF16, _) => Dtype::Bf16,
            (Stored::F32, _) => Dtype::F32,
            (Stored::F64, _) => Dtype::F64,
            (Stored::C64, _) => Dtype::C64,
            (Stored::F8_E4M3, _) => Dtype::F8E4m3Fn,
            (Stored::F8_E4M3FNUZ, _) => Dtype::F8E4m3Fnuz,
            (Stored::F8_E5M2, _) => Dtype::F8E5m2,
            (Stored::F8_E5M2FNUZ, _) => Dtype::F8E5m2Fnuz,
            (Stored::F8_E8M0, _) => Dtype::F8E8m0Fnu,
            // The file counts halves of a byte, and frameworks count pairs.
            (Stored::F4, Some(last)) if *last % 2 == 0 => {
                *last /= 2;
                Dtype::F4E2m1FnX2
            }
            _ => return Err(Error::Layout(format!("its rows of {stored} are not whole bytes"))),
        };
        Layout::row_major(dtype, &shape)
    }
}
