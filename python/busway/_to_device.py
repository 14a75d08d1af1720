"""`to_device`: host-to-device (H2D) copies."""

from typing import Any

from . import _frameworks, _native, _options, _stream_order, _tree
from ._frameworks import Framework, FrameworkName
from ._imports import is_compiling

Leaves = list[Any]

# A batch may consist of these alone, with no array.
_SCALAR_TYPES = {bool, int, float, str, bytes, type(None)}


class Uploader:
    """Uploads in the order of the current stream. `prefetch` has a subclass that does not."""

    def __init__(self, is_for_batches: bool) -> None:
        # A batch may hold no array, and its producer may refill it while the result is in use.
        self.is_for_batches = is_for_batches

    def wait_for_sources(self, leaves: Leaves, are_own: bool, target: Framework, gpu: int) -> None:
        # The engine follows the stream that it is given, which is enough for the target's arrays.
        if not are_own:
            _stream_order.wait_for_pending_work(leaves, gpu)

    def upload(
        self, exports: Leaves, target: Framework, gpu: int, narrowing: _native.Narrowing
    ) -> tuple[Leaves, bool]:
        return _native.upload(exports, target, gpu, target.stream(gpu), narrowing)


_DIRECT = Uploader(is_for_batches=False)


def to_device(
    data: Any, device: Any = None, *, dtype: Any = None, framework: FrameworkName | None = None
) -> Any:
    """Copies an array, or nested lists, tuples, dicts and dataclasses of them, to the GPU.

    The source has been read on return, and the result is ready in the order of the current stream.
    Whatever is not an array stays as it is.

    Args:
        device: Such as `1` or `"cuda:1"`. The default is the framework's current GPU.
        dtype: Downcasts arrays of its kind first: `"bfloat16"`, or `["bfloat16", "int32"]`.
        framework: Whose arrays to make. The default is the data's own; for NumPy, `DeviceArray`.
    """
    if is_compiling():
        from . import _compiled

        return _compiled.to_device(to_device, data, device, dtype, framework)
    source = _frameworks.owner(type(data))
    if source and source.can_compute and device is dtype is framework is None:
        # This is the fast path for a single array, where each microsecond counts.
        current = source.current_gpu()
        exports, stream = source.export_from_host([data]), source.stream(current)
        (sent,), _ = _native.upload(exports, source, current, stream, _options.UNCHANGED)
        return source.move(data, current) if sent is None else sent

    gpu, narrowing = _options.gpu_number(device), _options.narrowing(dtype)
    target = None if framework is None else _frameworks.named(framework)
    is_single = not _tree.is_container(type(data))
    if is_single and source is None:
        data = _frameworks.NUMPY.from_buffer(data)
    sent = send_tree(data, target, gpu, narrowing)
    if is_single and sent is data and _frameworks.owner(type(data)) is _frameworks.NUMPY:
        raise TypeError(f"the dtype {data.dtype} is not supported on a GPU. Give it numbers")
    return sent


def send_tree(
    tree: Any,
    target: Framework | None,
    gpu: int | None,
    narrowing: _native.Narrowing,
    uploader: Uploader = _DIRECT,
) -> Any:
    leaves: Leaves = []
    build = _tree.flatten(tree, leaves)
    kinds = set(map(type, leaves))
    sources = list(set(map(_frameworks.owner, kinds)))
    if any(sources):
        leaves = _send(leaves, sources, target, gpu, narrowing, uploader)
    elif unexpected := kinds - (_SCALAR_TYPES if uploader.is_for_batches else set()):
        names = " and ".join(sorted(kind.__name__ for kind in unexpected))
        raise TypeError(f"there is no array here, only {names}. Make one with numpy.asarray")
    return build(iter(leaves))


def _send(
    leaves: Leaves,
    sources: list[Framework | None],
    target: Framework | None,
    gpu: int | None,
    narrowing: _native.Narrowing,
    uploader: Uploader,
) -> Leaves:
    target = target or _frameworks.target_for(sources, leaves)
    gpu = target.current_gpu() if gpu is None else gpu
    if narrowing is not _options.UNCHANGED:
        narrowing.check_applies(_frameworks.dtype_names(leaves))
    are_own = all(source in (target, None) for source in sources) and target.uses_streams()
    # This comes first, since an export may read its array.
    uploader.wait_for_sources(leaves, are_own, target, gpu)
    is_batch = uploader.is_for_batches

    def export(owner: Framework, arrays: Leaves) -> Leaves:
        return owner.export_detached(arrays) if is_batch else owner.export_from_host(arrays)

    if len(sources) == 1 and sources[0]:
        exports = export(sources[0], leaves)
    else:
        exports = [
            (owner := _frameworks.owner(type(leaf))) and export(owner, [leaf])[0] for leaf in leaves
        ]
    sent, has_skipped = uploader.upload(exports, target, gpu, narrowing)
    if not has_skipped:
        return sent
    return [
        _leave_to_framework(leaf, target, gpu, narrowing, is_batch) if array is None else array
        for array, leaf in zip(sent, leaves, strict=True)
    ]


def _leave_to_framework(
    leaf: Any, target: Framework, gpu: int, narrowing: _native.Narrowing, may_be_refilled: bool
) -> Any:
    """Handles a leaf that is on a GPU already, is sparse, needs gradients or is not an array."""
    owner = _frameworks.owner(type(leaf))
    if owner is None:
        return leaf
    if owner is not _frameworks.NUMPY and owner.name != target.name:
        raise TypeError(
            f"this {type(leaf).__name__} is on a GPU, needs gradients or is no plain array, "
            f"so it cannot become {target.name}'s. Detach it, or leave framework= out"
        )
    # Narrowing on the host would read a pinned array ahead of the stream.
    moved = _options.narrowed(owner.move(leaf, gpu), owner, narrowing)
    return owner.snapshot(leaf) if may_be_refilled and moved is leaf else moved
