//! The output of `busway fit`.

mod assumptions;
mod json;
mod page;
mod settings;
