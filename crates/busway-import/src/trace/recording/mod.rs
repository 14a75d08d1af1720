//! busway's own recordings.

mod contents;
mod counters;
mod file_sources;
mod launches;
mod overhead;
mod process;
mod samples;
mod scan;
mod symbols;

use std::{collections::BTreeMap, io::Read, sync::Arc};

use busway_data::{
    Bytes,
    history::WindowSummary,
    recording::{self, Record},
    trace::{Source, Trace},
};

use super::error::Error;
use process::Process;
pub use scan::{RecordingScan, scan};

pub(super) fn read(input: impl Read) -> Result<Vec<Trace>, Error> {
    let (mut processes, mut machine) = (BTreeMap::<u64, Box<Process>>::new(), None);
    let mut history = Vec::new();
    let damage = recording::read(input, |process, time, record| match record {
        Record::Machine(json) => machine = crate::saved::read(&json).ok(),
        Record::Window(json) => history.extend(serde_json::from_str::<WindowSummary>(&json)),
        record => processes.entry(process).or_default().add(time, record),
    })?;
    let (mut traces, idle): (Vec<_>, Vec<_>) = processes
        .into_values()
        .map(|process| process.finish())
        .partition(|trace| !trace.activities.is_empty());
    traces.sort_by_key(|trace| (trace.rank, trace.origin()));

    let mut warnings: Vec<_> = idle.into_iter().flat_map(|trace| trace.warnings).collect();
    warnings.sort();
    warnings.dedup();
    if damage.gave_up {
        warnings.push("It is damaged, and only its start could be read.".to_owned());
    } else if damage.bytes > 0 {
        warnings
            .push(format!("{} of it are cut short or damaged, and left out.", Bytes(damage.bytes)));
    }
    if traces.is_empty() {
        traces.push(Trace { source: Source::Recording, ..Trace::default() });
    }
    warnings.into_iter().for_each(|warning| traces[0].warn_incomplete(warning));
    let (machine, history) = (machine.map(Arc::new), Arc::<[_]>::from(history));
    for trace in &mut traces {
        (trace.machine, trace.history) = (machine.clone(), history.clone());
    }
    Ok(traces)
}
