"""Wraps methods of single objects, out of sight of Keras's tracking and saving."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self.active = True
        # By object and name: the object, what its own attribute was, and the wrapper.
        self._made: dict[tuple[int, str], tuple[Any, Any, Function]] = {}

    def wrap(self, owner: Any, name: str, around: Function) -> None:
        """Have ``around(original, ...)`` called instead, in place of any earlier wrapper."""
        self.unwrap(owner, name)
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        # The second keeps TensorFlow's AutoGraph from rewriting the recorder.
        vars(wrapper).update(__signature__=inspect.signature(original), autograph_info__=None)
        self._made[id(owner), name] = owner, vars(owner).get(name), wrapper
        vars(owner)[name] = wrapper

    def unwrap(self, owner: Any, name: str) -> None:
        made = self._made.pop((id(owner), name), None)
        # A wrapper that someone else has wrapped or replaced must stay as it is.
        if made is None or vars(owner).get(name) is not made[2]:
            return
        if made[1] is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = made[1]

    def undo(self) -> None:
        self.active = False
        for (_, name), (owner, _, _) in list(self._made.items()):
            self.unwrap(owner, name)
