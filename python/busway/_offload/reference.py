"""What an `OffloadedTensor` refers to."""

from typing import Any, NamedTuple

from .streamer import Streamer
from .view import View
from .weight import Weight


class Reference(NamedTuple):
    streamer: Streamer
    weight: Weight
    view: View
    # Whether it is `weight[row]` or a view of that, so that a table need send only this part.
    is_row: bool = False
    # For a value of `state_dict` and its views, the snapshots whose addresses have been given out.
    snapshots: list[Any] | None = None
