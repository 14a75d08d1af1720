//! A matrix product's round trip at each size, and a sum's.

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
    lab::{Lab, sample},
    matrices::{Matrices, Operation},
    strategies::{Tools, Trip},
};
use crate::bench::error::{Outcome, cannot, ensure_right};

/// A way that would take longer for one product is left out.
const LONGEST: Duration = Duration::from_secs(2);
/// Its matrices are far larger than any cache.
const SUM_SIZE: usize = 4096;

pub fn run(lab: &Lab<'_>, sizes: &[usize], results: &mut Experiments) -> Outcome {
    let library = cublas::load().or_else(|error| cannot(&error.to_string()))?;
    let handle = |stream| Cublas::new(library, lab.context, lab.streams[stream]);
    let mut tools = Tools {
        cublas: [handle(0)?, handle(1)?],
        engine: Engine::new(**lab.context)?,
        pipeline: Pipeline::new(lab.context)?,
    };
    for (done, &size) in sizes.iter().enumerate() {
        let case = format!("matmul/{size}");
        (lab.progress)(done, sizes.len(), &case);
        let smaller = results.products.last();
        let found = lab
            .attempt(&case, || measure(lab, &mut tools, &case, Operation::Product, size, smaller));
        results.products.extend(found);
    }
    let size =
        results.products.last().map_or(SUM_SIZE, |largest| SUM_SIZE.min(largest.size as usize));
    results.sum =
        lab.attempt("sum", || measure(lab, &mut tools, "sum", Operation::Sum, size, None));
    Ok(())
}

fn measure<'a>(
    lab: &Lab<'a>,
    tools: &mut Tools<'a>,
    case: &str,
    operation: Operation,
    size: usize,
    smaller: Option<&Workload>,
) -> Outcome<Workload> {
    // Three matrices, in two kinds of memory at a time, and the pipeline's tiles.
    if 8 * 4 * size * size > lab.host_memory.min(lab.context.free_memory()?) {
        return cannot("its matrices do not fit the memory that is free");
    }
    // The work grows with the cube of the size.
    let check_length = |time_of: &dyn Fn(&Workload) -> Option<Timing>| {
        let grown = |smaller: &Workload| {
            let growth = (size as f64 / f64::from(smaller.size)).powi(3);
            Some(growth * time_of(smaller)?.median.0 as f64)
        };
        match smaller.map(grown) {
            Some(None) => cannot("it did not run at the size before"),
            Some(Some(time)) if time > LONGEST.as_nanos() as f64 => {
                cannot("it could take over 2 s a time")
            }
            _ => Ok(()),
        }
    };
    let matrices = Matrices::new(operation, size);
    let mut trip = Trip::new(lab, tools, &matrices)?;
    let [up, compute, down, whole] = trip.pageable()?;
    let mut strategies = BTreeMap::from([(Strategy::Pageable, whole)]);
    for strategy in Strategy::ALL.into_iter().skip(1) {
        if operation == Operation::Product
            || [Strategy::Pinned, Strategy::Resident].contains(&strategy)
        {
            let found = lab.attempt(&format!("{case}/{}", strategy.id()), || {
                if strategy == Strategy::ZeroCopy {
                    check_length(&|smaller| smaller.strategies.get(&strategy).copied())?;
                }
                trip.by(strategy)
            });
            strategies.extend(found.map(|timing| (strategy, timing)));
        }
    }
    let cpu = lab.attempt(&format!("{case}/cpu"), || {
        check_length(&|smaller| smaller.cpu)?;
        let (mut result, threads) = (vec![f32::NAN; size * size], host::fair_share());
        let mut work = || {
            matrices.on_cpu(&mut result, threads);
            Ok(())
        };
        let [timing] = sample(|| Ok([lab.time(&mut work)?]))?;
        ensure_right(matrices.is_result(&result)).map(|()| timing)
    });
    Ok(Workload { size: size as u32, up, compute, down, cpu, strategies })
}
