//! What the command and the Python module share: writing a user's files, making a recording, and
//! explaining traces.

#![deny(unsafe_code)]

pub mod files;
mod messages;
mod question;
mod recording;

pub use messages::notice;
pub use question::{Answer, Question};
pub use recording::{Recording, Saved};
