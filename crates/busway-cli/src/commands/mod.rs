//! A file for each command.

pub mod demo;
pub mod env;
pub mod run;
