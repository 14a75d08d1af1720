//! Runs the requested cases, and stores each one's measurements or its failure.

use std::cell::{Cell, RefCell};

use busway_data::{
    Bytes, cases,
    machine::Machine,
    measurement::{Failure, Key, Measurement},
};

use super::{
    error::{CaseError, CaseResult, cannot_run},
    sampling::Times,
};
use crate::plan::Probe;

pub struct CaseRunner<'a> {
    pub probe: &'a Probe<'a>,
    machine: RefCell<&'a mut Machine>,
    last_started: RefCell<(String, Option<usize>)>,
    started: Cell<usize>,
}

impl<'a> CaseRunner<'a> {
    pub fn new(probe: &'a Probe<'a>, machine: &'a mut Machine) -> Self {
        Self {
            probe,
            machine: RefCell::new(machine),
            last_started: RefCell::default(),
            started: Cell::new(0),
        }
    }

    pub fn wants(&self, case: &str) -> bool {
        self.probe.plan.cases.contains(&case)
    }

    /// Runs a case at each size, if it was asked for, until one fails.
    pub fn run(
        &self,
        key: Key,
        sizes: &[usize],
        mut measure: impl FnMut(usize) -> CaseResult<Times>,
    ) {
        if !self.wants(&key.case) {
            return;
        }
        if self.last_started.replace((key.case.clone(), key.gpu)) != (key.case.clone(), key.gpu) {
            let total = self.probe.plan.cases.len() * self.probe.gpus.len();
            (self.probe.progress)(
                self.started.replace(self.started.get() + 1).min(total),
                total,
                &key.case,
            );
        }
        for &len in sizes {
            match measure(len) {
                Ok(Times { wall, on_gpu }) => {
                    let measurement =
                        Measurement { key: key.clone(), bytes: Bytes(len as u64), wall, on_gpu };
                    self.machine.borrow_mut().measurements.push(measurement);
                }
                Err(CaseError { cause, reason }) => {
                    return self.machine.borrow_mut().failures.push(Failure { key, cause, reason });
                }
            }
        }
    }

    pub fn skip(&self, case: &str, gpu: Option<usize>, reason: &str) {
        self.run(Key::new(case, gpu), &[0], |_| cannot_run(reason));
    }

    /// Returns the value, or marks all of the GPU's cases as failed with the error.
    pub fn or_fail_all_cases<T>(&self, gpu: usize, outcome: CaseResult<T>) -> Option<T> {
        let fail_all = |case_error: &CaseError| {
            cases::ALL.iter().for_each(|case| {
                self.run(Key::new(case.0, Some(gpu)), &[0], |_| Err(case_error.clone()))
            });
        };
        outcome.inspect_err(fail_all).ok()
    }

    pub fn note_refused_pin(&self, len: usize) {
        let refused = &mut self.machine.borrow_mut().host.refused_pin;
        *refused = Some(refused.map_or(Bytes(len as u64), |least| least.min(Bytes(len as u64))));
    }
}
