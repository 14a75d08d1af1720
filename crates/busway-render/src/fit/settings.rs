//! The flags and commands that apply a placement in llama.cpp and Ollama.

use busway_analysis::fit::{Cache, Settings};

use crate::message::Fix;

pub fn lines(settings: Settings) -> Vec<Fix> {
    let Cache { context, parallel, kind, .. } = settings.cache;
    let mut flags = format!("-ngl {} -c {}", settings.llama_cpp_gpu_layers, context * parallel);
    if settings.cpu_moe_layers > 0 {
        flags += &format!(" --n-cpu-moe {}", settings.cpu_moe_layers);
    }
    let mut variables = String::new();
    if parallel > 1 {
        flags += &format!(" --parallel {parallel}");
        variables = format!("OLLAMA_NUM_PARALLEL={parallel} ");
    }
    if kind != Cache::DEFAULT.kind {
        flags += &format!(" -ctk {kind} -ctv {kind} -fa on");
        variables = format!("OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE={kind} {variables}");
    }
    let mut lines = vec![
        Fix::new("llama.cpp", flags),
        Fix::new("Ollama", format!("/set parameter num_gpu {}", settings.ollama_gpu_layers)),
        Fix::new("and", format!("/set parameter num_ctx {context}")),
    ];
    if !variables.is_empty() {
        lines.push(Fix::new("and start it with", variables + "ollama serve"));
    }
    lines
}
