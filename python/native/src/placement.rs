//! Renders `busway.placement`.

use std::path::Path;

use busway_analysis::report::pinned_rate_of;
use busway_data::placement::Placement;
use busway_probe::{Plan, Probe, probe};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::recording::{Rendered, rendered};

/// The link is only read, since the model may be using it.
#[pyfunction]
pub fn render_placement(py: Python<'_>, json: &str, gpu: usize) -> PyResult<Rendered> {
    let placement: Placement =
        serde_json::from_str(json).map_err(|error| PyValueError::new_err(error.to_string()))?;
    let read_link = || {
        let (plan, root) = (Plan::passive(), Path::new("/"));
        probe(&Probe { gpus: &[gpu], plan, loads_busy: false, root, progress: &|_, _, _| () }).ok()
    };
    let link_gb_per_s = py.detach(read_link).as_ref().and_then(pinned_rate_of);
    rendered("busway.placement", &Placement { link_gb_per_s, ..placement })
}
