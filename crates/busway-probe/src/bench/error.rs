//! Why a case gave no measurement.

use busway_data::measurement::Cause;

#[derive(Debug, Clone)]
pub struct CaseError {
    pub cause: Cause,
    pub reason: String,
}

pub type CaseResult<T = ()> = Result<T, CaseError>;

impl From<busway::cuda::Error> for CaseError {
    fn from(error: busway::cuda::Error) -> Self {
        Self { cause: Cause::DriverError, reason: error.to_string() }
    }
}

impl From<busway::Error> for CaseError {
    fn from(error: busway::Error) -> Self {
        Self { cause: Cause::DriverError, reason: error.to_string() }
    }
}

pub fn cannot_run<T>(reason: &str) -> CaseResult<T> {
    Err(CaseError { cause: Cause::CannotRun, reason: reason.to_owned() })
}

pub fn ensure_correct(is_correct: bool) -> CaseResult {
    is_correct.then_some(()).ok_or_else(|| CaseError {
        cause: Cause::WrongBytes,
        reason: "the bytes came out wrong".to_owned(),
    })
}
