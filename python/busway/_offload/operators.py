"""Runs one of PyTorch's operators on offloaded tensors, as its schema says.

A view costs no copy, and refers to the same weight. An operator that reads gets the weight on the
GPU. What an operator writes to a spilled weight goes back to the host, if all went well.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from . import rows
from .reference import Reference
from .view import View

aten = torch.ops.aten
# Inside it, the program's dispatch modes do not see busway's own work.
unobserved = torch._C._DisableTorchDispatch

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The normalising operators update these, though their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")


class _Traits(NamedTuple):
    is_view: bool
    is_composite: bool
    # The position and the name of each argument that it writes to.
    written: list[tuple[int, str]]
    refusal: str | None


class _Operand(NamedTuple):
    offloaded: Any
    # What the operator was given, and where that storage starts in the weight's.
    plain: Any
    start: int


@cache
def _traits(operator: Any) -> _Traits:
    arguments = operator._schema.arguments
    written = [
        (place, one.name)
        for place, one in enumerate(arguments)
        if (one.alias_info and one.alias_info.is_write) or one.name in _STATISTICS
    ]
    refusal = None
    if torch.Tag.inplace_view in operator.tags:
        refusal = f"{operator} cannot change its shape or storage in place. Assign to its .data"
    elif operator.namespace == "c10d":
        refusal = f"{operator} cannot use it after returning. Give it a clone()"
    has_one_tensor = sum("Tensor" in str(one.type) for one in arguments) == 1
    is_view = operator.is_view and operator.namespace == "aten"
    is_composite = is_view and operator.has_kernel_for_dispatch_key(_COMPOSITE)
    return _Traits(is_composite or (is_view and has_one_tensor), is_composite, written, refusal)


def decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs PyTorch's own definition of it in other operators."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def run(kind: Any, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """`kind` is the class of the offloaded tensors."""
    traits = _traits(operator)
    if traits.is_composite:
        # In inference mode `reshape` and `to` arrive whole, and may or may not be views.
        return decompose(operator, *args, **kwargs)
    if traits.is_view:
        return _make_view(kind, operator, args[0]._reference, args[1:], kwargs)
    if operator is aten.record_stream.default:
        # Each use of a weight does this for the copy that it gets.
        return None
    if operator is aten.set_.source_Tensor and type(args[0]) is not kind:
        return operator(args[0], shared(args[1]._reference))
    if traits.refusal:
        raise _find(kind, [*args, *kwargs.values()])[0]._reference.weight.refusal(traits.refusal)
    if traits.written:
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
        if written := _find(kind, targets):
            return _write(kind, operator, args, kwargs, written)
    if operator in _HOST_READERS and type(args[0]) is kind:
        return _HOST_READERS[operator](kind, operator, args, kwargs)
    return _read(kind, operator, args, kwargs)


def shared(reference: Reference) -> Any:
    """An ordinary tensor in the weight's own memory, which stays on the GPU while that is held."""
    streamer, weight, view = reference[:3]
    with streamer.lock, unobserved(), torch.inference_mode(False):
        return view.on(streamer.share(weight))


def _find(kind: Any, values: Any) -> list[Any]:
    found: list[Any] = []
    _replaced(kind, values, found.append)
    return found


def _replaced(kind: Any, value: Any, replace: Callable[[Any], Any]) -> Any:
    if type(value) is kind:
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([_replaced(kind, item, replace) for item in value])
    return value


def _make_view(
    kind: Any, operator: Any, base: Reference, options: Any, named: Mapping[str, Any]
) -> Any:
    # Every linear layer transposes its weight, so that answer is kept.
    infer = _infer_views if options or named else _infer_views_once
    views = infer(operator, base.view, base.weight.nbytes, *options, **named)
    is_row = base.is_row or (operator is aten.select.int and options[0] == 0)

    def wrap(view: View) -> Any:
        return kind.wrap(Reference(base.streamer, base.weight, view, is_row, base.snapshots))

    return wrap(views) if type(views) is View else list(map(wrap, views))


def _infer_views(operator: Any, view: View, nbytes: int, /, *options: Any, **named: Any) -> Any:
    with unobserved():
        flat = torch.empty(nbytes // view.dtype.itemsize, dtype=view.dtype, device="meta")
        found = operator(view.on(flat), *options, **named)
    return View.of(found) if isinstance(found, torch.Tensor) else list(map(View.of, found))


_infer_views_once = lru_cache(maxsize=1024)(_infer_views)


def _read(
    kind: Any, operator: Any, args: Any, kwargs: Mapping[str, Any], is_for_rows: bool = False
) -> Any:
    streamers = set()

    def fetch(tensor: Any) -> _Operand:
        streamers.add(tensor._reference.streamer)
        return _fetch(tensor, is_for_rows)

    result = _call(kind, operator, args, kwargs, fetch)
    # The operands are gone by now, so their memory can take the next weights.
    for streamer in streamers:
        with streamer.lock, unobserved():
            streamer.advance()
    return result


def _fetch(tensor: Any, is_for_rows: bool) -> _Operand:
    streamer, weight, view, is_row, _ = tensor._reference
    with streamer.lock, unobserved():
        if is_row and (table := streamer.take_table(weight)) is not None:
            return _Operand(tensor, *rows.send_view(table, view, streamer.gpu))
        return _Operand(tensor, view.on(streamer.take(weight, is_for_rows or is_row)), 0)


def _call(
    kind: Any, operator: Any, args: Any, kwargs: Mapping[str, Any], fetch: Callable[[Any], _Operand]
) -> Any:
    operands: list[_Operand] = []

    def unwrap(tensor: Any) -> Any:
        operands.append(operand := fetch(tensor))
        return operand.plain

    named = {key: _replaced(kind, value, unwrap) for key, value in kwargs.items()}
    result = operator(*_replaced(kind, args, unwrap), **named)
    return _replaced(torch.Tensor, result, partial(_rewrap, operands))


def _rewrap(operands: list[_Operand], result: Any) -> Any:
    """Some operators, such as `dropout` and `unsafe_split`, give a view without saying so."""
    for offloaded, plain, _ in operands:
        if result is plain:
            return offloaded
    for offloaded, plain, start in operands:
        if torch._C._is_alias_of(result, plain):
            return offloaded.wrap(offloaded._reference._replace(view=View.of(result).moved(start)))
    return result


def _write(
    kind: Any, operator: Any, args: Any, kwargs: Mapping[str, Any], written: list[Any]
) -> Any:
    owners = {one._reference.weight: one._reference.streamer for one in written}
    if torch._C._len_torch_dispatch_stack():
        raise next(iter(owners)).refusal("it cannot be changed while it is being traced")
    involved = {one._reference.streamer for one in _find(kind, [*args, *kwargs.values()])}
    with ExitStack() as stack:
        for streamer in sorted(involved, key=id):
            stack.enter_context(streamer.lock)
        # An operator may resize its `out=`, which must be refused with the weight unchanged.
        has_out = any(one.is_out for one in operator._schema.arguments)
        copies = {one: owner.take_writable(one, has_out) for one, owner in owners.items()}
        targets: list[_Operand] = []

        def fetch(tensor: Any) -> _Operand:
            _, weight, view, _, _ = tensor._reference
            if weight not in copies:
                return _fetch(tensor, False)
            targets.append(_Operand(tensor, view.on(copies[weight]), 0))
            return targets[-1]

        result = _call(kind, operator, args, kwargs, fetch)
        for offloaded, plain, _ in targets:
            if View.of(plain) != offloaded._reference.view:
                raise offloaded._reference.weight.refusal(f"{operator} cannot change its shape")
        # Packing can run out of memory, so it is all done before any weight changes.
        packed = {
            weight: weight.host_form(copies[weight], owner.gpu)
            for weight, owner in owners.items()
            if weight.resident is None
        }
        for weight, owner in owners.items():
            owner.store(weight, copies[weight], packed.get(weight))
    return result


def _read_rows(kind: Any, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    streamer, weight, view, _, _ = args[0]._reference
    send = rows.sender(operator, args, kwargs)
    # A tracer must see the lookup, since the indices may be its inputs.
    if send is None or torch._C._len_torch_dispatch_stack():
        return _read(kind, operator, args, kwargs)
    with streamer.lock:
        if (table := streamer.take_table(weight)) is not None:
            found = send(view.on(table), streamer.gpu)
            streamer.advance()
            return found
    return _read(kind, operator, args, kwargs, is_for_rows=True)


def _read_copy(kind: Any, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Saving a model copies each weight to the host, which needs no room on the GPU."""
    streamer, weight, view, _, _ = args[0]._reference
    device, dtype = kwargs.get("device"), kwargs.get("dtype", view.dtype)
    if device is None or device.type != "cpu" or dtype != view.dtype or kwargs.get("non_blocking"):
        return _read(kind, operator, args, kwargs)
    with streamer.lock, unobserved():
        flat = weight.host if isinstance(weight.host, torch.Tensor) else weight.snapshot()
        plain = view.on(flat)
    return operator(plain, **kwargs)


_HOST_READERS = {
    aten.embedding.default: _read_rows,
    aten.index.Tensor: _read_rows,
    aten._to_copy.default: _read_copy,
}
