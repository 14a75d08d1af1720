"""Reads the pickled configs of OmegaConf, which Hydra uses, as plain dicts and lists.

Each node points to its parent, so `pickle.rs` lets only these classes hold themselves.
"""

from typing import Any, ClassVar

# A node's metadata holds type hints. One like `Tuple[Any, ...]` is pickled as a call to `getitem`.
_TYPE_HINTS = ("typing.Any", "typing.Dict", "typing.List", "typing.Tuple", "_operator.getitem")
_PLAIN_TYPES = {"DictConfig": dict, "ListConfig": list, "TupleConfig": tuple}


class Node:
    """Stands for a config, one of its values, their metadata, or a type hint in that.

    Its content is kept in a table, so printing, hashing or freeing a node never follows a cycle.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    contents: ClassVar[dict[int, tuple["Node", Any]]]
    # This type replaces a config's class saved as a value, such as Lightning's `hparams_type`.
    plain_type: ClassVar[type | None]

    def __init__(self, *_hints: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        content = dict.get(state, "_content", dict.get(state, "_val"))
        if self.plain_type is tuple and type(content) is list:
            content = tuple(content)
        self.contents[id(self)] = self, content


class NodeClasses:
    """The subclasses of `Node` for one pickle, which share a table."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[Node, Any]] = {}
        self._made: dict[type | None, type[Node]] = {}

    @property
    def has_nodes(self) -> bool:
        return bool(self._contents)

    def find(self, module: str, name: str) -> type[Node] | None:
        is_node = module.startswith("omegaconf.") and name.endswith(("Config", "Node", "Metadata"))
        if not is_node and f"{module}.{name}" not in _TYPE_HINTS:
            return None
        if (plain := _PLAIN_TYPES.get(name)) not in self._made:
            members = {"__slots__": (), "contents": self._contents, "plain_type": plain}
            self._made[plain] = type("Node", (Node,), members)
        return self._made[plain]
