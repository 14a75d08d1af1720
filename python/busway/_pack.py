"""`pack`: lossless compression into pinned memory."""

from typing import Any

from . import _frameworks, _native, _options, _stream_order, _tree
from ._imports import is_compiling
from ._to_host import to_host


def pack(data: Any, device: Any = None, *, dtype: Any = None) -> Any:
    """Compresses an array, or nested lists and dicts of them, to be uploaded more than once.

    Each becomes a `Packed`: a lossless copy in pinned memory, which `to_device` decompresses on the
    GPU as it arrives, and `to_host` on the CPU. Whatever is not an array stays as it is.

    Args:
        device: The GPU that the memory should be near. Any GPU can be sent the result.
        dtype: Narrows arrays of its kind first, as in `to_device`.
    """
    if is_compiling():
        from . import _compiled

        return _compiled.run_eagerly(pack, data, device, dtype=dtype)
    gpu, narrowing = _options.gpu_number(device), _options.narrowing(dtype)
    if not _tree.is_container(type(data)) and not _frameworks.owner(type(data)):
        data = _frameworks.NUMPY.from_buffer(data)
    leaves: list[Any] = []
    build = _tree.flatten(data, leaves)
    narrowing.check_applies(_frameworks.dtype_names(leaves))
    # `device` only says where the memory goes, so the current GPU's work counts as well.
    for number in {None, gpu}:
        _stream_order.wait_for_pending_work(leaves, number)
    packed = [_pack_one(leaf, gpu, narrowing) for leaf in leaves]
    if leaves and {_frameworks.owner(type(leaf)) for leaf in packed} <= {None, _frameworks.NUMPY}:
        raise TypeError("there is no array of numbers here. Make one with numpy.asarray")
    return build(iter(packed))


def _pack_one(leaf: Any, gpu: int | None, narrowing: _native.Narrowing) -> Any:
    owner = _frameworks.owner(type(leaf))
    if owner is None or owner is _frameworks.PACKED:
        return leaf
    framework = owner if owner.can_compute else _frameworks.DLPACK
    gpu = framework.current_gpu() if gpu is None else gpu
    array = owner.plain(leaf)
    if owner.gpu_of(array) is not None:
        array = to_host(array)
    (export,) = (_frameworks.owner(type(array)) or owner).export_from_host([array])
    # NumPy arrays may go to any framework, so they are stored row-major, which all accept.
    packed = _native.pack(
        export, framework.name, owner.can_compute and framework.keeps_order, gpu, narrowing
    )
    return packed or _options.narrowed(owner.keep_unpacked(array), owner, narrowing)
