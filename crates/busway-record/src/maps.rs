//! The executable mappings of this process.
//!
//! They are read from `/proc/self/maps`. The dynamic loader's own functions take its lock, which a
//! library's constructor may hold while it waits for CUDA.

use std::{fs, ops::Range, path::Path};

#[derive(PartialEq)]
pub struct Mapping {
    pub addresses: Range<u64>,
    pub offset: u64,
    /// The path is empty for JIT-compiled code.
    pub path: String,
}

impl Mapping {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn is_file(&self) -> bool {
        self.path.starts_with('/')
    }

    pub fn file_offset(&self, address: u64) -> u64 {
        address - self.addresses.start + self.offset
    }

    pub fn folder(&self) -> Option<&Path> {
        Path::new(&self.path).parent()
    }
}

pub fn containing(mappings: &[Mapping], address: u64) -> Option<&Mapping> {
    let index = mappings.partition_point(|mapping| mapping.addresses.end <= address);
    mappings.get(index).filter(|mapping| mapping.addresses.contains(&address))
}

/// Returns the executable mappings, sorted by address.
pub fn executable() -> Vec<Mapping> {
    let mapping = |line: &str| {
        let number = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        fields.next().filter(|access| access.contains('x'))?;
        Some(Mapping {
            addresses: number(start)?..number(end)?,
            offset: number(fields.next()?)?,
            path: fields.nth(2).unwrap_or_default().trim_start().to_owned(),
        })
    };
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(mapping).collect()
}
