//! Gives each upload from a mapped file its place in that file.

use busway_data::trace::{FilePosition, Work};
use foldhash::HashMap;

use crate::trace::builder::{Builder, numbered};

#[derive(Default)]
pub struct FileSources {
    numbers: HashMap<u64, u32>,
    by_correlation: HashMap<u64, FilePosition>,
}

impl FileSources {
    pub fn add(&mut self, correlation: u32, file: u64, offset: u64) {
        let position = FilePosition::new(numbered(&mut self.numbers, file), offset);
        self.by_correlation.extend(position.map(|position| (correlation.into(), position)));
    }

    pub fn attach(&self, builder: &mut Builder) {
        for (activity, correlation) in &mut builder.activities {
            if let (Work::Copy(copy), Some((_, correlation))) = (&mut activity.kind, *correlation) {
                copy.file = self.by_correlation.get(&correlation).copied();
            }
        }
    }
}
