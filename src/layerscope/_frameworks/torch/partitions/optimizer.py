"""An optimizer of flat partitions, shown as one that holds each parameter by itself."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.torch.partitions.fragments import Fragment


class Member(NamedTuple):
    """A fragment in an optimizer, whose real parameter ``held()`` has it from ``offset`` on.

    That has ``size`` elements when it is updated, though during a pass it may show more.
    """

    fragment: Fragment
    held: Callable[[], Tensor]
    offset: int
    size: int


class PartitionedOptimizer(Optimizer):
    """A read-only view of an optimizer, with stand-ins in place of its flat parameters.

    It never steps. Its hooks are those of the real optimizer.

    Attributes:
        inner: The real optimizer.
        fragments: All fragments of its model, also the frozen ones.
    """

    def __init__(
        self,
        inner: Optimizer,
        groups: Sequence[Sequence[Member | Tensor]],
        fragments: Iterable[Fragment],
    ) -> None:
        """``groups`` has the members of each group. A tensor there has no stand-in."""
        # `Optimizer.__init__` is not called, since recordings take that for a new optimizer.
        self.inner, self.fragments = inner, list(fragments)
        self._members = [each for group in groups for each in group if isinstance(each, Member)]
        self._others = [each for group in groups for each in group if isinstance(each, Tensor)]
        self.param_groups = [
            {"params": [x.fragment.stand_in if isinstance(x, Member) else x for x in group]}
            for group in groups
        ]
        self.state: Any = {}
        # By stand-in, the id of the real state that its own was made from.
        self._sources: dict[Tensor, int] = {}
        self._shown: list[Member] = []
        self.follow_settings()
        # Runs name an optimizer by its class.
        self.__class__ = type(type(inner).__name__, (type(self),), {})

    def __repr__(self) -> str:
        return f"<the partitions of {type(self.inner).__name__}>"

    def register_step_pre_hook(self, hook: Any) -> RemovableHandle:
        return self.inner.register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> RemovableHandle:
        return self.inner.register_step_post_hook(hook)

    def follow_settings(self) -> None:
        """Copy the real groups' settings, such as the learning rate."""
        for ours, theirs in zip(self.param_groups, self.inner.param_groups, strict=False):
            ours.update({key: value for key, value in theirs.items() if key != "params"})

    def follow_weights(self) -> None:
        """Point the stand-ins at the partitions as they are now."""
        for fragment in self.fragments:
            fragment.follow()

    def show_gradients(self, stepping: Optimizer) -> list[Tensor]:
        """Give gradients to the stand-ins of all that an optimizer is about to update.

        Returns those stand-ins. Call `hide` after the update, so that the memory can be freed.
        """
        held = {id(each) for group in stepping.param_groups for each in group["params"]}
        self._shown = [member for member in self._members if id(member.held()) in held]
        for member in self._shown:
            stand_in, gradient = member.fragment.stand_in, self._gradient_of(member)
            stand_in.grad = None if gradient is None else gradient.to(stand_in.dtype)
        return [member.fragment.stand_in for member in self._shown]

    def show_state(self, only_stepping: bool = False) -> None:
        """Fill ``state`` with views of the real state, until `hide`."""
        states = self.inner.state
        self.state.update({other: states[other] for other in self._others if other in states})
        for member in self._shown if only_stepping else self._members:
            fragment, real = member.fragment, states.get(member.held())
            if not real and not fragment.span.length:
                # Its part is needed for the whole to be complete, and looks like any other.
                real = next(filter(None, states.values()), None)
            if not real:
                self.state.pop(fragment.stand_in, None)
                continue
            if self._sources.get(fragment.stand_in) != id(real):
                self._sources[fragment.stand_in], self.state[fragment.stand_in] = id(real), {}
            own = self.state.setdefault(fragment.stand_in, {})
            for key, value in real.items():
                if not isinstance(value, Tensor) or key == "step":
                    own[key] = value
                elif value.is_floating_point() and (
                    value.numel() == member.size or not fragment.span.length
                ):
                    own[key] = fragment.cut(value, member.offset)

    def hide(self) -> None:
        """Drop the views of gradients and state."""
        shown, self._shown = self._shown, []
        for member in shown:
            member.fragment.stand_in.grad = None
        for fragment in self.fragments:
            self.state.get(fragment.stand_in, {}).clear()

    def release(self) -> None:
        """Drop all views, since the library is about to move or free the partitions."""
        self.hide()
        for fragment in self.fragments:
            fragment.release()

    def _gradient_of(self, member: Member) -> Tensor | None:
        gradient = member.held().grad
        return None if gradient is None else member.fragment.cut(gradient, member.offset)
