//! Chooses the metrics for a chip: as many as can be collected in a single pass.

use std::ffi::CStr;

use busway_cuda::cupti::{Api, Chip, Metrics};
use busway_data::counters::Counter::{self, *};

use super::error::CounterError;

/// The metric names for each counter, with the most important counters first. The second names are
/// for Blackwell, which has a separate L2 cache for system memory. Without `srcunit_tex`, traffic
/// between the two L2 partitions would be counted too.
const METRIC_NAMES: [(Counter, &[&CStr]); 11] = [
    (
        SystemLoads,
        &[
            c"lts__t_sectors_srcunit_tex_aperture_sysmem_op_read.sum",
            c"syslts__t_sectors_srcunit_tex_aperture_sysmem_op_read.sum",
        ],
    ),
    (
        SystemStores,
        &[
            c"lts__t_sectors_srcunit_tex_aperture_sysmem_op_write.sum",
            c"syslts__t_sectors_srcunit_tex_aperture_sysmem_op_write.sum",
        ],
    ),
    (
        DeviceLoads,
        &[
            c"lts__t_sectors_srcunit_tex_aperture_device_op_read.sum",
            c"lts__t_sectors_srcunit_tex_op_read.sum",
        ],
    ),
    (
        DeviceStores,
        &[
            c"lts__t_sectors_srcunit_tex_aperture_device_op_write.sum",
            c"lts__t_sectors_srcunit_tex_op_write.sum",
        ],
    ),
    (DramRead, &[c"dram__bytes_read.sum", c"dram__bytes_op_read.sum"]),
    (DramWritten, &[c"dram__bytes_write.sum", c"dram__bytes_op_write.sum"]),
    (Nanoseconds, &[c"gpu__time_duration.sum"]),
    (
        SystemRequests,
        &[
            c"lts__t_requests_srcunit_tex_aperture_sysmem.sum",
            c"syslts__t_requests_srcunit_tex_aperture_sysmem.sum",
        ],
    ),
    (
        DeviceLoadRequests,
        &[
            c"lts__t_requests_srcunit_tex_aperture_device_op_read.sum",
            c"lts__t_requests_srcunit_tex_op_read.sum",
        ],
    ),
    (
        DeviceLoadHits,
        &[
            c"lts__t_requests_srcunit_tex_aperture_device_op_read_lookup_hit.sum",
            c"lts__t_requests_srcunit_tex_op_read_lookup_hit.sum",
        ],
    ),
    (WarpLoads, &[c"l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum"]),
];
/// The report needs at least this many counters from the start of the list.
const REQUIRED_COUNT: usize = 4;

/// Returns the metrics, and the counter that each one measures.
pub fn for_chip(api: &'static Api, chip: &Chip) -> Result<(Metrics, Vec<Counter>), CounterError> {
    // Every chip has this metric, so a failure here means that CUPTI does not know the chip.
    Metrics::new(api, chip, &[c"gpu__time_duration.sum"])?;
    let (mut names, mut counters) = (Vec::new(), Vec::new());
    for (index, (counter, spellings)) in METRIC_NAMES.into_iter().enumerate() {
        let with =
            |&name| Some((name, Metrics::new(api, chip, &[&names[..], &[name]].concat()).ok()?));
        // Only the first name that the chip supports has the intended meaning on it.
        match spellings.iter().find_map(with).map(|(name, mut metrics)| (name, metrics.passes())) {
            Some((name, Ok(1))) => {
                names.push(name);
                counters.push(counter);
            }
            _ if index < REQUIRED_COUNT => {
                return Err(CounterError::UnsupportedChip(chip.name.to_string_lossy().into()));
            }
            _ => {}
        }
    }
    Ok((Metrics::new(api, chip, &names)?, counters))
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;

    use super::*;

    #[test]
    #[ignore = "needs BUSWAY_CUPTI to name NVIDIA's library: with no driver, that of CUDA 12.8 or 13.0"]
    fn every_generation_gives_its_counters_in_one_pass() {
        let api = Api::load(std::env::var_os("BUSWAY_CUPTI").unwrap().as_ref()).unwrap();
        api.load_profiler();
        // Without a driver this fails, but only after it has initialised the host side.
        let _ = api.start_profiler();
        let all = METRIC_NAMES.map(|entry| entry.0).to_vec();
        let older = [&all[..7], &[WarpLoads]].concat();
        let generations = [("TU102 TU116 GA100 GA102 AD102", older), ("GH100 GB100 GB202", all)];
        for (chips, expected) in generations {
            for name in chips.split(' ') {
                let chip = Chip { name: CString::new(name).unwrap(), availability: None };
                let (mut metrics, counters) = for_chip(api, &chip).unwrap();
                assert_eq!((name, metrics.passes(), counters), (name, Ok(1), expected.clone()));
            }
        }
    }
}
