//! Many copies as one. Their bytes are staged one after another, so that the link does not idle
//! between them, and the small ones share a kernel.

mod checks;
mod download;
mod layout;
mod upload;

pub(crate) use checks::check_room;
pub use download::Download;
pub use upload::Upload;
