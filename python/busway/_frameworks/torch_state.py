"""The state that PyTorch keeps for each thread, and what it means for a copy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack as _function_modes
from torch.utils._device import DeviceContext

_is_jit_tracing = torch._C._is_tracing
_has_transforms = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_AUTOCAST_DEVICES = ("cpu", "cuda")


def is_intercepted() -> bool:
    """Whether a tracer, a transform or a mode must see a copy, so that PyTorch has to make it."""
    return (
        _count_dispatch_modes() > 0
        or _is_jit_tracing()
        or _has_transforms()
        or forward_ad._current_level >= 0
        # `with torch.device(...)` affects only the functions that make tensors.
        or (_has_function_modes() and set(map(type, _function_modes())) != {DeviceContext})
    )


def is_symbolic() -> bool:
    """Whether tensors are being traced or transformed, so that their values may not be read."""
    modes = map(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.__members__.values())
    return bool(_is_jit_tracing() or _has_transforms() or any(modes))


def can_be_inherited() -> bool:
    """Whether `capture` covers all of this thread's state."""
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
    return not (is_intercepted() or top_hooks(False)) and torch._C._is_torch_function_enabled()


def capture() -> AbstractContextManager[object]:
    """Gives this thread's state to the new thread that enters the result."""
    autocasts = [
        (device, torch.get_autocast_dtype(device))
        for device in _AUTOCAST_DEVICES
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device)
    ]
    streams, modes = _current_streams(), _function_modes()
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    caches_casts = torch.is_autocast_cache_enabled()

    @contextmanager
    def inherit() -> Iterator[None]:
        # These are never restored, since going back would start a context on GPU 0.
        for stream in streams:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for device, dtype in autocasts:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=caches_casts))
            for mode in modes:
                # Entering a `DeviceContext` would also change a variable that all threads share.
                torch._C._push_on_torch_function_stack(mode)
                stack.callback(torch._C._pop_torch_function_stack)
            yield

    return inherit()


def _current_streams() -> list[Any]:
    """Each GPU's current stream unless it is the default one, and then the current GPU's."""
    if not torch.cuda.is_initialized():
        return []
    streams = map(torch.cuda.current_stream, range(torch.cuda.device_count()))
    return [*(stream for stream in streams if stream.cuda_stream), torch.cuda.current_stream()]
