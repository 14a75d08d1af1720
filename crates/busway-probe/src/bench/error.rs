//! Why a case gave no measurement.

use busway_data::measurement::Cause;

#[derive(Debug, Clone)]
pub struct Problem {
    pub cause: Cause,
    pub reason: String,
}

pub type Outcome<T = ()> = Result<T, Problem>;

impl From<busway::cuda::Error> for Problem {
    fn from(error: busway::cuda::Error) -> Self {
        Self { cause: Cause::DriverError, reason: error.to_string() }
    }
}

impl From<busway::Error> for Problem {
    fn from(error: busway::Error) -> Self {
        Self { cause: Cause::DriverError, reason: error.to_string() }
    }
}

pub fn cannot<T>(reason: &str) -> Outcome<T> {
    Err(Problem { cause: Cause::CannotRun, reason: reason.to_owned() })
}

pub fn ensure_right(is_right: bool) -> Outcome {
    is_right.then_some(()).ok_or_else(|| Problem {
        cause: Cause::WrongBytes,
        reason: "the bytes came out wrong".to_owned(),
    })
}
