//! Classifies the functions and operators that PyTorch's profiler lists.

use std::sync::LazyLock;

use busway_data::{stacks::FrameKind, trace::PROFILER_STEP};
use foldhash::HashSet;

type Names = LazyLock<HashSet<&'static str>>;

/// Operators that are there to copy or to wait.
const COPY_OPERATORS: [&str; 9] = [
    "to",
    "copy_",
    "item",
    "_local_scalar_dense",
    "nonzero",
    "is_nonzero",
    "pin_memory",
    "index",
    "masked_select",
];
/// The profiler cuts every entry of `sys.path` from a file's name, so only the first folder says
/// whose the file is.
static PACKAGES: Names = LazyLock::new(|| {
    names(
        "IPython PIL _pytest absl accelerate albumentations apex asyncio bitsandbytes \
    click collections colossalai composer concurrent cupy cv2 deepspeed detectron2 dgl \
    diffusers einops email fairscale fairseq fastai fbgemm_gpu flash_attn flashinfer fsspec h5py html \
    http huggingface_hub hydra importlib ipykernel jinja2 json kornia librosa lightning \
    lightning_fabric lightning_utilities logging megatron mlflow mmcv mmdet mmengine monai \
    multiprocessing nemo numba numpy omegaconf pandas pathlib peft pluggy pyarrow pydantic \
    pytorch_lightning ray re requests rich safetensors scipy sentence_transformers sentencepiece \
    sglang skimage sklearn sympy tensorboard tensorboardX tensorrt_llm tiktoken timm tokenizers torch \
    torch_geometric torchao torchaudio torchdata torchmetrics torchrec torchvision tornado tqdm \
    traitlets transformer_engine transformers triton trl ultralytics unittest unsloth urllib urllib3 \
    vllm wandb webdataset xformers yaml zipfile zmq",
    )
});
/// Users often have folders named `datasets` and `kernels`, so those packages are known by their files.
const DATASETS: [&str; 5] =
    ["arrow_", "iterable_dataset.py", "table.py", "formatting/", "features/"];
/// The modules of Python's library that are single files, and are often on a stack.
static MODULES: Names = LazyLock::new(|| {
    names(
        "_collections_abc _weakrefset abc contextlib copy dataclasses enum functools \
    genericpath gzip inspect os pathlib pickle posixpath queue random runpy selectors shutil socket \
    ssl subprocess tarfile tempfile threading traceback typing warnings weakref zipfile",
    )
});
/// These only pass a call on, and would be a third of every stack.
const WRAPPERS: [&str; 5] =
    ["<shim>", "torch/_ops.py", "torch/utils/_contextlib.py", "contextlib.py", "runpy.py"];
const MODULE_CALLS: [&str; 2] = ["_call_impl", "_wrapped_call_impl"];

fn names(list: &'static str) -> HashSet<&'static str> {
    list.split(' ').collect()
}

/// Shorter scopes explain no idle time, and would take most of the memory.
pub fn is_worth_keeping(kind: FrameKind, duration: i64) -> bool {
    match kind {
        FrameKind::Library => duration >= 10_000,
        FrameKind::Operator => duration >= 50_000,
        FrameKind::Range | FrameKind::User | FrameKind::CopyOperator => true,
    }
}

/// Before 2022, ranges were listed as operators, in a category of another name.
pub fn operator(name: &str, is_old: bool) -> FrameKind {
    match name.strip_prefix("aten::") {
        Some(operator) if COPY_OPERATORS.contains(&operator) => FrameKind::CopyOperator,
        None if name.starts_with(PROFILER_STEP) || (is_old && !name.contains("::")) => {
            FrameKind::Range
        }
        _ => FrameKind::Operator,
    }
}

/// Classifies a name such as `train.py(12): step`, and drops an object's address from it.
pub fn function(name: &str) -> Option<(&str, FrameKind)> {
    // Objects such as Polars' frames have a `collect` method, which is not garbage collection.
    if name == "<built-in function collect>" {
        return Some(("gc.collect", FrameKind::Operator));
    }
    if let Some(builtin) = name.strip_prefix("<built-in ") {
        let bare = builtin.trim_end_matches('>').split(" of ").next().unwrap_or(builtin);
        return Some((bare.rsplit(' ').next().unwrap_or(bare), FrameKind::Operator));
    }
    let Some((place, function)) = name.rsplit_once("): ") else {
        return Some((name, FrameKind::Library));
    };
    let file = place.rsplit_once('(').map_or(place, |parts| parts.0);
    let is_library = match file.split_once(['/', '\\']) {
        _ if file.starts_with('<') => !file.starts_with("<ipython") && file != "<stdin>",
        Some(("kernels", rest)) => rest.starts_with("_internals/") || rest.starts_with("layer"),
        Some(("datasets", rest)) => DATASETS.iter().any(|start| rest.starts_with(start)),
        Some((folder, _)) => {
            PACKAGES.contains(folder)
                || ["-packages", "/lib/python3"].iter().any(|it| file.contains(it))
        }
        None => MODULES.contains(file.trim_end_matches(".py")),
    };
    let kind = if is_library { FrameKind::Library } else { FrameKind::User };
    (!is_library || !is_wrapper(file, function)).then_some((name, kind))
}

pub fn is_wrapper(file: &str, function: &str) -> bool {
    WRAPPERS.contains(&file) || MODULE_CALLS.contains(&function)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_folder_says_whose_a_function_is() {
        let kind = |file: &str| function(&format!("{file}(3): f")).map(|found| found.1);
        for file in [
            "train.py",
            "mytorch/a.py",
            "datasets/coco.py",
            "src/transformers/a.py",
            "/home/a (1)/b.py",
            "<stdin>",
        ] {
            assert_eq!(kind(file), Some(FrameKind::User), "{file}");
        }
        for file in [
            "transformers/a.py",
            "torch\\nn\\a.py",
            "queue.py",
            "datasets/arrow_dataset.py",
            "/v/site-packages/a.py",
            "<string>",
        ] {
            assert_eq!(kind(file), Some(FrameKind::Library), "{file}");
        }
        assert_eq!(kind("torch/_ops.py"), None);
        let builtin = function("<built-in method read of _io.FileIO object at 0x7f>");
        assert_eq!(builtin, Some(("read", FrameKind::Operator)));
    }
}
