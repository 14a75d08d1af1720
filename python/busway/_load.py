"""`load`: safetensors files to the GPU."""

import os
from typing import Any

from . import _frameworks, _native, _options
from ._frameworks import FrameworkName


def load(
    path: str | os.PathLike[str],
    device: Any = None,
    *,
    dtype: Any = None,
    framework: FrameworkName | None = None,
) -> dict[str, Any]:
    """Reads safetensors straight to the GPU, and gives each tensor by its name.

    Args:
        path: A file, an index of shards, or a folder that holds either.
        device: As in `to_device`, and so is `dtype`.
        framework: The default is the first of PyTorch, JAX and CuPy that is imported or, failing
            that, installed.
    """
    checkpoint = _native.Checkpoint(os.path.expanduser(path))
    gpu, narrowing = _options.gpu_number(device), _options.narrowing(dtype)
    target = _frameworks.default() if framework is None else _frameworks.named(framework)
    gpu = target.current_gpu() if gpu is None else gpu
    arrays = checkpoint.load(target, gpu, target.stream(gpu), narrowing)
    return dict(zip(checkpoint.names(), arrays, strict=True))
