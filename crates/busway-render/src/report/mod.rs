//! The output of `busway report`.

mod advice;
mod before_after;
mod buffers;
mod code;
mod findings;
mod gate;
mod history;
mod json;
mod page;
mod perfetto;
mod predictions;
mod timeline;
mod verdict;

pub use history::window_line;
pub use page::document;
pub(crate) use perfetto::is_export;
pub use perfetto::to_perfetto;

pub use crate::document::Timeline;
