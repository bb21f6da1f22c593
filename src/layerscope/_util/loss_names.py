"""Tells by their names which of a run's logged scalars are its loss and its validation loss.

A name is read as words, so ``train/loss``, ``Loss/train`` and ``trainLoss`` are the same. Any word
that is not listed here makes it something else, such as one term of the loss.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]")
_LOSS = frozenset({"loss", "losses"})
_TRAINING = frozenset({"train", "training", "tr", "trn"})
# The best first: a test loss stands in only where there is no other.
_HELD_OUT = ("val", "eval", "valid", "validation", "evaluation", "dev", "test", "testing")
_OF_STEP = frozenset({"step", "batch", "iter", "iteration"})
_OF_EPOCH = frozenset({"epoch", "avg", "average", "mean"})
_NEUTRAL = frozenset({"total", "metrics", "charts", "logged"})


@lru_cache(maxsize=4096)
def _words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(name))


def _losses(names: Iterable[str], allowed: frozenset[str]) -> list[str]:
    """Return the names that say "loss", and otherwise only the allowed or neutral words."""
    known = allowed | _LOSS | _NEUTRAL
    return [name for name in names if _words(name) & _LOSS and _words(name) <= known]


def loss_name(names: Iterable[str]) -> str | None:
    """Return the name of the steps' training loss. An average over an epoch is not that."""

    def rank(name: str) -> tuple[bool, bool, int, str]:
        words = _words(name)
        return name != "loss", not words & _OF_STEP, len(words - {"logged"}), name

    return min(_losses(names, _TRAINING | _OF_STEP), key=rank, default=None)


def validation_loss_name(names: Iterable[str]) -> str | None:
    """Return the name of the validation loss: that of a whole pass, rather than of its batches."""

    def rank(name: str) -> tuple[bool, int, int, str]:
        words = _words(name)
        return bool(words & _OF_STEP), min(map(_HELD_OUT.index, words & held_out)), len(words), name

    held_out = frozenset(_HELD_OUT)
    found = _losses(filter(is_validation, names), held_out | _OF_STEP | _OF_EPOCH)
    return min(found, key=rank, default=None)


def is_validation(name: str) -> bool:
    """Tell whether a name is that of a figure on held-out data, such as ``Accuracy/test``."""
    return not _words(name).isdisjoint(_HELD_OUT)


def loss_first(names: Iterable[str]) -> list[str]:
    """Return the names in the order in which views list them: the loss, then the rest by name."""
    loss = loss_name(ordered := sorted(names))
    return sorted(ordered, key=lambda name: name != loss)
