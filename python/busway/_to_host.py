"""`to_host`: device-to-host (D2H) copies."""

from collections import defaultdict
from typing import Any

from . import _frameworks, _native, _options, _stream_order, _tree
from ._frameworks import Framework
from ._imports import is_compiling


def to_host(data: Any, *, dtype: Any = None, out: Any = None) -> Any:
    """Copies a GPU array, or nested lists, tuples, dicts and dataclasses of them, to the host.

    It follows the current stream's earlier work, and is complete on return. PyTorch's tensors stay
    tensors, and all others become NumPy arrays. A `Packed` is unpacked, and anything else stays.

    Args:
        dtype: Narrows arrays of its kind on the way, as in `to_device`.
        out: Host arrays to fill, nested as `data` is. Reusing them saves the cost of new pages.
    """
    if is_compiling():
        from . import _compiled

        return _compiled.to_host(to_host, data, dtype, out)
    narrowing = _options.narrowing(dtype)
    owner = _frameworks.owner(type(data))
    if owner and dtype is out is None and (gpu := owner.gpu_of(data)) is not None:
        # This is the fast path for a single array, where each microsecond counts.
        exports, stream = owner.export_from_gpu([owner.dense(data)], gpu), owner.stream(gpu)
        (fetched,) = _native.download(exports, owner.on_host, gpu, stream, narrowing, None)
        return owner.fetch(data) if fetched is None else fetched

    leaves: list[Any] = []
    build = _tree.flatten(data, leaves)
    outs = None if out is None else _tree.align(out, data)
    groups: defaultdict[tuple[Framework, int], list[int]] = defaultdict(list)
    on_host = []
    for index, leaf in enumerate(leaves):
        owner = _frameworks.owner(type(leaf))
        gpu = owner.gpu_of(leaf) if owner else None
        if owner and gpu is not None:
            groups[owner, gpu].append(index)
        elif owner and owner in (_frameworks.TENSOR_CONTAINERS, _frameworks.PACKED) and not outs:
            leaves[index] = owner.fetch(leaf)
        elif owner and outs:
            raise ValueError("with out=, every array in the data must be on a GPU")
        elif owner:
            on_host.append(leaf)
    if on_host:
        _stream_order.wait_for_pending_work(on_host, None)
    if narrowing is not _options.UNCHANGED:
        narrowing.check_applies(_frameworks.dtype_names(leaves))
    for (owner, gpu), places in groups.items():
        arrays = [leaves[place] for place in places]
        filled = _fetch(arrays, owner, gpu, narrowing, outs and [outs[place] for place in places])
        for place, array in zip(places, filled, strict=True):
            leaves[place] = array
    return build(iter(leaves))


def _fetch(
    arrays: list[Any],
    owner: Framework,
    gpu: int,
    narrowing: _native.Narrowing,
    outs: list[Any] | None,
) -> list[Any]:
    if owner.can_compute:
        # These run on the GPU, so that fewer bytes are copied.
        if narrowing is not _options.UNCHANGED:
            arrays = [_options.narrowed(array, owner, narrowing) for array in arrays]
        arrays = list(map(owner.dense, arrays))
    stream = owner.stream(gpu)
    if outs:
        if any(_frameworks.owner(type(out)) is not owner for out in outs):
            # Another framework's stream may still be using them.
            _stream_order.wait_for_pending_work(outs, gpu)
        left = [pair for pair in zip(outs, arrays, strict=True) if not owner.fill(*pair)]
        exports = owner.export_from_gpu([array for _, array in left], gpu)
        writable = [_export_to_fill(out) for out, _ in left]
        _native.download(exports, owner.on_host, gpu, stream, narrowing, writable)
        return outs
    exports = owner.export_from_gpu(arrays, gpu)
    fetched = _native.download(exports, owner.on_host, gpu, stream, narrowing, None)
    return [
        owner.fetch(array) if new is None else new
        for new, array in zip(fetched, arrays, strict=True)
    ]


def _export_to_fill(out: Any) -> object:
    owner = _frameworks.owner(type(out))
    return owner and owner.export_to_fill(out)
