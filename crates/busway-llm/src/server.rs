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

    /// Returns the model's layer count, or `None` if the server cannot move layers.
    fn layers(&self) -> Option<u32> {
        None
    }

    fn generate(&self, prompt: &str, tokens: u32, gpu_layers: Option<u32>) -> Result<Generation>;

    /// The loaded model's bytes, and how many of them are in VRAM.
    fn memory_use(&self) -> Result<Option<[u64; 2]>> {
        Ok(None)
    }

    /// Unloads the model, and returns whether the server can do so.
    fn unload(&self) -> Result<bool> {
        Ok(false)
    }
}
