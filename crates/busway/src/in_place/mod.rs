//! Uploads straight from the page cache, for a program that keeps uploading from a mapped file.
//!
//! busway maps the file a second time and pins that mapping, so the program's own stays pageable.
//! Nothing tells busway of an `munmap` or a write. Instead each upload checks, while its DMA runs, that
//! the program's range still holds the pinned pages. If it does not, the copy is made again another way.
//!
//! This is for the preloaded library, whose hooks must report launches to [`release`],
//! captures to [`captures`], and a context's end to [`ContextEnd`].

mod budget;
mod busy_streams;
pub mod captures;
mod context_end;
mod lease;
mod monitor;
mod pinned_file;
pub mod release;
mod sources;
mod upload;

pub use budget::{Room, page_table_len, room_for};
pub use context_end::ContextEnd;
pub use upload::{Declined, Uploaded, upload};

reasons! {
    /// Why an upload from a mapped file did not go straight from its pages.
    NotInPlace:
    FirstRead "first-read" "not uploaded often enough to be pinned",
    NotCached "not-cached" "not in the page cache",
    LowMemory "low-memory" "too little free memory to pin it",
    Changed "changed" "the file or its mapping has just changed",
    FileSystem "file-system" "its file system could hide a change",
    OldKernel "old-kernel" "too short to be worth checking before Linux 6.11",
    Unreachable "unreachable" "the file cannot be opened again",
    Refused "refused" "the driver cannot pin it",
    Busy "busy" "its stream, or another thread, was busy",
}

impl From<busway_cuda::Error> for NotInPlace {
    fn from(_: busway_cuda::Error) -> Self {
        Self::Refused
    }
}

impl From<busway_host::mapped_file::Refusal> for NotInPlace {
    fn from(refusal: busway_host::mapped_file::Refusal) -> Self {
        use busway_host::mapped_file::Refusal;
        match refusal {
            Refusal::Unreachable => Self::Unreachable,
            Refusal::FileSystem => Self::FileSystem,
            Refusal::Changing => Self::Changed,
        }
    }
}
