//! What the benchmark needs from an LLM server.

use busway_data::Nanos;

use crate::error::Result;

/// One request's work, by the server's own clock.
pub struct Generation {
    pub load: Option<Nanos>,
    pub prompt: (u64, Nanos),
    pub reply: (u64, Nanos),
}

pub trait Server: Sync {
    fn name(&self) -> &'static str;

    /// `None` if it cannot move them.
    fn layers(&self) -> Option<u32> {
        None
    }

    fn generate(&self, prompt: &str, tokens: u32, gpu_layers: Option<u32>) -> Result<Generation>;

    /// The loaded model's bytes, and how many of them are in VRAM.
    fn residence(&self) -> Result<Option<[u64; 2]>> {
        Ok(None)
    }

    /// Says whether it can.
    fn unload(&self) -> Result<bool> {
        Ok(false)
    }
}
