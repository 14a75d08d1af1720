//! What a trace shows of the program, which decides the advice.

use busway_data::trace::{Framework, Source, Trace};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Program {
    /// `None` means plain CUDA.
    pub framework: Option<Framework>,
    pub library: Option<Library>,
    pub is_training: bool,
    pub has_data_loader: bool,
    pub pins_batches: bool,
    pub has_graphs: bool,
    pub is_compiled: bool,
    pub source: Source,
    pub is_sampled: bool,
}

/// The library that runs the program's loop, and has settings of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Library {
    LlamaCpp,
    Vllm,
    Trainer,
    Lightning,
    Generate,
}

impl Program {
    /// Whether the program has chosen to use CUDA graphs. XLA launches graphs by itself, but only
    /// within each jitted function.
    pub fn has_own_graphs(self) -> bool {
        self.has_graphs && self.framework != Some(Framework::Jax)
    }

    pub fn of(trace: &Trace) -> Self {
        let has = |parts: &[&str]| {
            trace.names.iter().any(|name| parts.iter().any(|part| name.contains(part)))
        };
        let pytorch = ["aten::", "at::native", "vectorized_elementwise_kernel"];
        let framework = match trace.source {
            Source::Recording => trace.framework,
            Source::Xla => Some(Framework::Jax),
            Source::Kineto => Some(Framework::PyTorch),
            Source::Nsight | Source::Nvprof | Source::Rocprof => {
                has(&pytorch).then_some(Framework::PyTorch)
            }
        };
        // The first part matches both `backward` and `Backward`.
        let training = ["ackward", "wgrad", "_bwd", "Optimizer.step", "multi_tensor_apply"];
        let is_training = has(&training);
        // Loading a model runs other functions of that file.
        let generates = has(&[": generate", " in generate"]);
        // vLLM has ggml's kernels too, and a Trainer also evaluates with `generate`.
        let libraries = [
            (Library::Vllm, &["vllm/", "vllm::"][..], true),
            (Library::LlamaCpp, &["ggml", "mul_mat_q", "mul_mat_vec"], framework.is_none()),
            (Library::Generate, &["transformers/generation/utils.py"], !is_training && generates),
            (Library::Trainer, &["transformers/trainer.py"], true),
            (Library::Lightning, &["lightning/pytorch/", "pytorch_lightning/"], true),
        ];
        Self {
            framework,
            library: libraries.into_iter().find_map(|(library, names, is_possible)| {
                (is_possible && has(names)).then_some(library)
            }),
            is_training,
            has_data_loader: has(&["DataLoader", "torch/utils/data/"]),
            pins_batches: has(&["_utils/pin_memory.py", "aten::pin_memory"]),
            has_graphs: trace.has_graphs,
            source: trace.source,
            is_sampled: !trace.stacks.samples.is_empty(),
            is_compiled: has(&[
                "triton_poi_",
                "triton_red_",
                "triton_per_",
                "Torch-Compiled Region",
            ]),
        }
    }
}
