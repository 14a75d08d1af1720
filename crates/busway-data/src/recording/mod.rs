//! The `.busway` file: a header, then chunks of records that processes append as they run.

mod chunks;
mod records;

pub use chunks::{Chunk, Damage, MAGIC, ReadError, VERSION, header, read};
pub use records::{Call, Counted, GpuWork, Hashed, Id, Location, RangeKey, Record};
