"""Starts a recording, with the adapter for the model's framework."""

import os
import platform
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from layerscope import __version__
from layerscope._errors import UnsupportedError, UsageError
from layerscope._frameworks.identify import framework_of
from layerscope._record import lifetime
from layerscope._record.destination import settle_store
from layerscope._record.options import Options, parse_options
from layerscope._record.recorder import Recorder
from layerscope._record.session import Session, Watcher


class Subject(Protocol):
    """Models and optimizers that their framework's adapter has checked."""

    roots: Sequence[object]

    def describe(self) -> dict[str, Any]: ...

    def watch(self, session: Session) -> Watcher: ...


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    path: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Recorder:
    """Record every layer of a model, or of a dict of models, until the recorder is closed.

    ``optimizer`` may be a list. ``config`` is a dict or YAML file of options; keywords win.
    Bad options raise here; after that, no failure of the recorder ends the training.
    """
    chosen = parse_options(config, options if path is None else options | {"path": path})
    subject = _find_subject(model, optimizer, chosen)
    lifetime.close_watchers_of(subject.roots)
    place = new_path() if chosen.path is None else chosen.path
    chosen = settle_store(place, chosen)
    meta = {
        **subject.describe(),
        "layerscope_version": __version__,
        "python_version": platform.python_version(),
        "options": chosen.shareable(),
    }
    session = Session(place, chosen, meta)
    session.optimizer = optimizer
    session.watcher = subject.watch(session)
    lifetime.register(session, subject.roots)
    return Recorder(session)


def _find_subject(model: Any, optimizer: Any, options: Options) -> Subject:
    models = dict(model) if isinstance(model, Mapping) else {"": model}
    frameworks = {framework_of(member) for member in models.values()}
    if frameworks == {"jax"}:
        from layerscope._frameworks.jax.subject import JaxSubject

        return JaxSubject(model, optimizer, options)
    if not models or not all(isinstance(name, str) for name in models):
        raise UsageError("A dict of models needs at least one, and a string as each key.")
    if frameworks == {"keras"}:
        from layerscope._frameworks.keras.subject import KerasSubject

        return KerasSubject(models, optimizer, options)
    if frameworks == {"tensorflow"}:
        from layerscope._frameworks.tensorflow.subject import TensorFlowSubject

        return TensorFlowSubject(models, optimizer, options)
    if frameworks == {"torch"}:
        from layerscope._frameworks.torch.subject import TorchSubject

        return TorchSubject(models, optimizer, options)
    for member in models.values():
        if framework_of(member) is None:
            raise UnsupportedError(
                "watch needs a torch.nn.Module, a Keras model, a tf.Module, a dict of such models, "
                f"or JAX parameters, not {type(member).__name__}."
            )
    raise UnsupportedError("These models are of different frameworks. Watch each by itself.")


def new_path() -> str:
    # `secrets` leaves the random state that training may depend on untouched.
    return os.path.join("layerscope-runs", time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2))
