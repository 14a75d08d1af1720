//! Writes what one process records in one window of time.

use std::{env, process};

use busway_cuda::Device;
use busway_data::{
    recording::{Chunk, Record},
    trace::Framework,
};

use crate::{
    clock::now,
    contents, counters,
    log::{self, Log},
    maps::Mapping,
    sampling::{self, Sampling},
    settings::Settings,
    writer::Writer,
};

/// The record with which this process starts each window.
pub fn process_record(loaded: &[Mapping]) -> Record {
    let rank = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
        .iter()
        .find_map(|name| env::var(name).ok()?.parse().ok());
    let markers = [
        ("/libtorch", Framework::PyTorch),
        ("/jaxlib/", Framework::Jax),
        ("/cupy", Framework::CuPy),
    ];
    let is_loaded = |marker: &str| loaded.iter().any(|file| file.path.contains(marker));
    let framework = markers.into_iter().find(|marker| is_loaded(marker.0)).map(|marker| marker.1);
    Record::Process { pid: process::id(), rank, framework }
}

pub struct Window {
    pub settings: Settings,
    writer: Writer,
    described_gpus: Vec<u32>,
    sampling: Option<Sampling>,
}

impl Window {
    pub fn new(settings: Settings, process: Record) -> Result<Self, String> {
        let writer = Writer::new(&settings, process)
            .map_err(|error| format!("cannot write to {:?}: {error}", settings.file))?;
        Ok(Self { settings, writer, described_gpus: Vec::new(), sampling: None })
    }

    pub fn open(&mut self) {
        let extras = self.settings.extras;
        log::open();
        contents::set_enabled(extras.contents);
        counters::start();
        // A report on counters leaves out all idle time.
        self.sampling = (extras.stacks && !extras.counters).then(sampling::start);
    }

    /// Notes the time at which tracing is resumed or paused.
    pub fn mark(&self, edge: &Record) {
        log::with(|log| log.push(now(), edge));
    }

    pub fn write(&mut self) {
        let ((mut chunks, dropped), mut devices) =
            log::with_state(|log| (log.take(), log.devices.clone())).unwrap_or_default();
        devices.retain(|device| !self.described_gpus.contains(device));
        let describe = |&device: &u32| {
            let gpu = Device::get(device as usize).ok()?;
            Some(Record::Gpu { device, name: gpu.name().ok()?, address: gpu.pci_address().ok()? })
        };
        if !devices.is_empty() {
            chunks.insert(0, Chunk::of(devices.iter().filter_map(describe)));
        }
        if self.writer.write(&chunks, dropped + log::take_missed()) {
            self.described_gpus.extend(devices);
        } else {
            log::with_state(Log::clear_caches);
        }
    }

    pub fn warn(&mut self, warning: String) {
        self.writer.write(&[Chunk::of([Record::Warning(warning)])], 0);
    }

    /// Writes the remaining records of a window that was opened.
    pub fn close(mut self) {
        self.sampling = None;
        self.write();
        if log::close() {
            self.write_end();
        }
    }

    /// Ends a window with no more records.
    pub fn write_end(&mut self) {
        self.writer.write(&[Chunk::of([Record::End])], 0);
    }

    pub fn fail(&mut self, reason: &str) {
        self.warn(format!("Nothing was recorded: {reason}."));
        self.write_end();
    }
}
