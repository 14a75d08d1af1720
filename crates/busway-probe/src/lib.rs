//! Measures what a machine's GPU link can do.

mod round_trip;

pub use round_trip::round_trip;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cuda(#[from] busway::cuda::Error),
    #[error(
        "the bytes of the {route} copy came back changed. If the plain copy does this too, check the \
         card's seating and riser; if only busway's does, please report it"
    )]
    Corrupted { route: &'static str },
}
