"""Finds the queued GPU work that may still be using host arrays.

Only pinned memory can have any: a copy to or from pageable memory has finished with it on return.
"""

from typing import Any

from . import _frameworks, _native

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


def pending_work(leaves: list[Any], gpu: int | None) -> list[_native.Event]:
    """If a leaf is pinned, an event on each framework's current stream.

    A NumPy array does not say which framework owns its memory, so every framework in use counts. A
    `gpu` of `None` means each framework's current GPU.
    """
    owners = map(_frameworks.owner, map(type, leaves))
    found = (owner.host_address(leaf) for owner, leaf in zip(owners, leaves, strict=True) if owner)
    addresses = [address for address in found if address is not None]
    if not addresses or not _native.any_pinned(addresses, gpu):
        return []
    streams = set()
    for framework in _frameworks.imported():
        if framework.uses_streams():
            number = framework.current_gpu() if gpu is None else gpu
            stream = framework.stream(number) or 0
            # The work may be another thread's, and the legacy stream waits for every thread's own.
            streams.add((number, stream if stream > _PER_THREAD_STREAM else _LEGACY_STREAM))
    if not streams:
        streams.add((_frameworks.DLPACK.current_gpu() if gpu is None else gpu, _LEGACY_STREAM))
    return [_native.Event(*stream) for stream in streams]


def wait_for_pending_work(leaves: list[Any], gpu: int | None) -> None:
    for event in pending_work(leaves, gpu):
        event.wait()
