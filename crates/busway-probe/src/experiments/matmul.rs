//! Times a matrix multiplication with its copies at each size, and a matrix sum.

use std::{collections::BTreeMap, time::Duration};

use busway::{
    Engine, Pipeline,
    cuda::cublas::{self, Cublas},
    host,
};
use busway_data::{
    experiments::{Experiments, Strategy, Workload},
    stats::Timing,
};

use super::{
    gpu_context::{GpuContext, sample},
    matrices::{Matrices, Operation},
    strategies::{Handles, MatrixJob},
};
use crate::bench::error::{CaseResult, cannot_run, ensure_correct};

/// A strategy that would take longer than this for one product is left out.
const LONGEST: Duration = Duration::from_secs(2);
/// Its matrices are far larger than any cache.
const SUM_SIZE: usize = 4096;

pub fn run(gpu_context: &GpuContext<'_>, sizes: &[usize], results: &mut Experiments) -> CaseResult {
    let library = cublas::load().or_else(|error| cannot_run(&error.to_string()))?;
    let handle = |stream| Cublas::new(library, gpu_context.context, gpu_context.streams[stream]);
    let mut handles = Handles {
        cublas: [handle(0)?, handle(1)?],
        engine: Engine::new(**gpu_context.context)?,
        pipeline: Pipeline::new(gpu_context.context)?,
    };
    for (done, &size) in sizes.iter().enumerate() {
        let case = format!("matmul/{size}");
        (gpu_context.progress)(done, sizes.len(), &case);
        let smaller = results.products.last();
        let found = gpu_context.attempt(&case, || {
            measure(gpu_context, &mut handles, &case, Operation::Product, size, smaller)
        });
        results.products.extend(found);
    }
    let size =
        results.products.last().map_or(SUM_SIZE, |largest| SUM_SIZE.min(largest.size as usize));
    results.sum = gpu_context
        .attempt("sum", || measure(gpu_context, &mut handles, "sum", Operation::Sum, size, None));
    Ok(())
}

fn measure<'a>(
    gpu_context: &GpuContext<'a>,
    handles: &mut Handles<'a>,
    case: &str,
    operation: Operation,
    size: usize,
    smaller: Option<&Workload>,
) -> CaseResult<Workload> {
    // There must be room for three matrices in two kinds of memory, and for the pipeline's tiles.
    if 8 * 4 * size * size > gpu_context.host_memory.min(gpu_context.context.free_memory()?) {
        return cannot_run("its matrices do not fit the memory that is free");
    }
    // The work grows with the cube of the size.
    let check_length = |time_of: &dyn Fn(&Workload) -> Option<Timing>| {
        let grown = |smaller: &Workload| {
            let growth = (size as f64 / f64::from(smaller.size)).powi(3);
            Some(growth * time_of(smaller)?.median.0 as f64)
        };
        match smaller.map(grown) {
            Some(None) => cannot_run("it did not run at the size before"),
            Some(Some(time)) if time > LONGEST.as_nanos() as f64 => {
                cannot_run("it could take over 2 s a time")
            }
            _ => Ok(()),
        }
    };
    let matrices = Matrices::new(operation, size);
    let mut job = MatrixJob::new(gpu_context, handles, &matrices)?;
    let [up, compute, down, whole] = job.pageable()?;
    let mut strategies = BTreeMap::from([(Strategy::Pageable, whole)]);
    for strategy in Strategy::ALL.into_iter().skip(1) {
        if operation == Operation::Product
            || [Strategy::Pinned, Strategy::Resident].contains(&strategy)
        {
            let found = gpu_context.attempt(&format!("{case}/{}", strategy.id()), || {
                if strategy == Strategy::ZeroCopy {
                    check_length(&|smaller| smaller.strategies.get(&strategy).copied())?;
                }
                job.by(strategy)
            });
            strategies.extend(found.map(|timing| (strategy, timing)));
        }
    }
    let cpu = gpu_context.attempt(&format!("{case}/cpu"), || {
        check_length(&|smaller| smaller.cpu)?;
        let (mut result, threads) = (vec![f32::NAN; size * size], host::fair_share());
        let mut work = || {
            matrices.on_cpu(&mut result, threads);
            Ok(())
        };
        let [timing] = sample(|| Ok([gpu_context.time(&mut work)?]))?;
        ensure_correct(matrices.is_result(&result)).map(|()| timing)
    });
    Ok(Workload { size: size as u32, up, compute, down, cpu, strategies })
}
