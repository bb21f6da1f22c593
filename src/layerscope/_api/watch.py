"""``watch``, which picks the adapter for a model's framework, and ``track``, which finds models."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from layerscope._errors import UnsupportedError, UsageError
from layerscope._frameworks.identify import framework_of
from layerscope._frameworks.keras import keras_2
from layerscope._record.adapters import Adapter
from layerscope._record.options import Options, WatchOptions, parse_options, show_options
from layerscope._record.recorder import Recorder
from layerscope._record.startup import start_session
from layerscope._record.tracking import decorate

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@show_options
def watch(
    model: Any,
    optimizer: Any = None,
    *,
    path: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **options: Unpack[WatchOptions],
) -> Recorder:
    """Record every layer of a model while it trains, until the recorder is closed.

    A bad option raises here, before anything is created. After that, no failure of the recorder
    ends the training. A size is a number of bytes, or text such as ``"500 MB"``.

    Args:
        model: A PyTorch module, a Keras model, a ``tf.Module``, a dict of such models by name, or
            JAX parameters.
        optimizer: The optimizer whose updates count the steps, or a list of optimizers. In PyTorch
            it may be inside a wrapper, such as Lookahead.
        path: A new or empty folder for the run, or a URL. Default: ``None``, for a new folder under
            ``layerscope-runs/``.
        config: A dict or a YAML file of the options below, and of ``path``. Keywords that you pass
            override it.
        storage_options: Settings and credentials for a cloud URL. They are never stored in the run.
            Default: ``None``.
        resume: Whether to continue the run at ``path``, if there is one. Default: ``False``.
        start_step: The number of the first step. Default: ``None``, for 0 or for the step at which
            a resumed run goes on.
        hparams: The settings that tell this run from others, as a dict, namespace or dataclass,
            which may be nested. In ``run.hparams`` they join those that are found in the optimizer,
            the script's arguments and elsewhere. ``False`` stores none. Default: ``None``.
        every: Record statistics on every nth step. Default: ``1``.
        records: What is recorded beside the statistics. The first three show faults of wiring.
            Default: ``("loss", "data", "loop", "signals")``.
        probe: Whether to run experiments on a copy of the model, at the first step and then ever
            more rarely. They find faults such as a missing causal mask. Default: ``False``.
        kinds: The kinds of tensor that get statistics. ``input``, ``input_grad`` and
            ``optimizer_state`` can be added. Default:
            ``("weight", "buffer", "grad", "update", "activation", "activation_grad", "custom")``.
        include: Patterns for the paths of the layers to record, such as ``"blocks.*.qkv"``.
            Default: ``None``, for all layers.
        exclude: Patterns for the paths of layers to leave out. Default: ``None``.
        include_types: The classes of the layers to record, or their names. Default: ``None``, for
            all classes.
        budget: The share of the step time that recording may take, such as 0.05. Fewer steps are
            then recorded in full. Default: ``None``, for no limit. On an accelerator the limit is
            0.05, unless you pass ``None`` yourself.
        flush_seconds: The longest time for which a finished step waits to be written. Default:
            ``None``, for 2 seconds, or 60 with a URL.
        max_bytes: The size past which the oldest statistics are thinned out. Default: ``None``, for
            no cap.
        on_non_finite: ``"raise"`` stops the training before a NaN or infinity reaches the weights.
            In PyTorch, ``"skip"`` leaves that update out and goes on. Default: ``"record"``.
        on_spike: In PyTorch, ``"skip"`` leaves out an update whose loss or gradient spikes.
            Default: ``"record"``.
        max_skips: How many updates in a row may be skipped before `SkipLimitError` is raised.
            Default: ``20``.
        incident_bytes: The most that the capture of a non-finite step may take inside the run, and
            those of all spikes together as well, or 0 to capture nothing. Default: ``None``, which
            keeps the captures in a private folder, since they hold training data.
        quiet: Whether to turn off the findings that are printed during training. Default:
            ``False``.
        on_finding: A function that is called once with each new `Finding`, on a thread of its own,
            or its name as ``"module:function"``. Default: ``None``.
        webhook: A URL to which each new finding is posted as JSON, or ``"$NAME"`` for an
            environment variable that holds one. It is never stored. Default: ``None``.
        stop_on: The kinds of finding, or the least severity, at which the training is ended: by a
            trainer's own flag, or else by `TrainingStoppedError`. Default: ``None``.
        forward: The trackers that get the findings and some per-layer curves, live, in the run that
            your program has there: ``"wandb"``, ``"mlflow"`` or ``"tensorboard"``. Default: ``()``.
        snapshot_every: Store whole tensors on every nth step, and the final weights. Default:
            ``None``, for never.
        snapshot: The kinds of tensor that a snapshot holds. Default: ``("weight", "buffer",
            "grad")``.
        snapshot_memory: The memory for tensors that wait to be written. Default: ``1_000_000_000``.
        max_snapshot_bytes: The size past which old snapshots are thinned out. Default: ``None``,
            for no cap.
        compression: How snapshots are compressed: an algorithm's name, or a dict with a level from
            0 to 9. Default: ``{"algorithm": "blosc_zstd", "level": 1, "shuffle": True}``.
        gradient_compression: The same for gradients. Default: ``None``, to use ``compression``.
        chunk_bytes: The size of a snapshot's chunks before compression. Default: ``4_194_304`` (4
            MiB).
        gradient_chunk_bytes: The same for gradients. Default: ``None``, to use ``chunk_bytes``.
        store: The format of snapshots. ``"icechunk"`` adds commits, branches and tags. Default:
            ``"zarr"``.
        commit_every: With Icechunk, the number of snapshots in a commit. Default: ``1``.
        branch: With Icechunk, the branch to write to. Default: ``"main"``.
        tag_snapshots: With Icechunk, whether to commit every snapshot and tag it ``step-N``.
            Default: ``False``.

    Returns:
        The recorder. Close it when the training ends, or use it as a context manager.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with layerscope.watch(model, optimizer, path="runs/first") as recorder:
        ...     for _ in range(3):
        ...         optimizer.zero_grad()
        ...         loss = model(torch.ones(8, 4)).square().mean()
        ...         loss.backward()
        ...         optimizer.step()
        ...         recorder.log(loss=loss)
        >>> layerscope.open_run("runs/first").steps()["step"].tolist()
        [0, 1, 2]
    """
    chosen = parse_options(config, options, path)
    return Recorder(start_session(_adapter_for(model, optimizer, chosen), chosen, optimizer))


def _adapter_for(model: Any, optimizer: Any, options: Options) -> Adapter:
    """Return the adapter of the framework that the model, or each of a dict of models, uses."""
    models = dict(model) if isinstance(model, Mapping) else {"": model}
    frameworks = {framework_of(member) for member in models.values()}
    if frameworks - {None} == {"jax"}:
        from layerscope._record.jax.adapter import JaxAdapter

        return JaxAdapter(model, optimizer, options)
    if not models or not all(isinstance(name, str) for name in models):
        raise UsageError("A dict of models needs at least one, and a string as each key.")
    # To all else, a model of Keras 2 is a tf.Module.
    if all(framework_of(each) == "keras" or keras_2.is_layer(each) for each in models.values()):
        from layerscope._record.keras.adapter import KerasAdapter

        return KerasAdapter(models, optimizer, options)
    if frameworks == {"tensorflow"}:
        from layerscope._record.keras.tf_modules import TensorFlowAdapter

        return TensorFlowAdapter(models, optimizer, options)
    if frameworks == {"torch"}:
        from layerscope._record.torch.adapter import TorchAdapter

        return TorchAdapter(models, optimizer, options)
    for member in models.values():
        if framework_of(member) is None:
            raise UnsupportedError(
                "watch needs a torch.nn.Module, a Keras model, a tf.Module, a dict of such models, "
                f"or JAX parameters, not {type(member).__name__}."
            )
    raise UnsupportedError("These models are of different frameworks. Watch each by itself.")


@overload
def track(function: Callable[Arguments, Result], /) -> Callable[Arguments, Result]: ...


@overload
def track(
    *,
    path: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **options: Unpack[WatchOptions],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...


@show_options
def track(
    function: Any = None,
    /,
    *,
    path: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **options: Unpack[WatchOptions],
) -> Any:
    """Decorate a training function, to record the PyTorch or Keras models that it trains.

    The function needs no other change. A PyTorch model is found when it is first called with
    gradients on, and a Keras model at its first ``fit`` or ``train_on_batch``. In PyTorch, the
    scalar ``loss`` is the sum of what ``backward`` was called on, and several optimizers keep
    their parts of it as ``loss/0``, ``loss/1`` and so on. For JAX and ``GradientTape`` loops, use
    `watch`.

    Use it bare, as ``@track``, or with options. A second call of the function records to
    ``runs/a-2`` after ``runs/a``, unless ``resume`` is set.

    Args:
        function: The function to record, which may not be a generator or a coroutine.
        path: A new or empty folder, or a URL. The default is a new folder under
            ``layerscope-runs/``.
        config: A dict or a YAML file of options. Keywords take precedence over it.
        **options: The options of `watch`.

    Returns:
        The decorated function, whose attribute ``path`` is that of its latest run, or ``None``
            before the first. Without ``function``, a decorator.

    Raises:
        LayerscopeError: If an option is wrong. A pattern that matches no layer is refused later,
            when the model is found.

    Examples:
        >>> import torch
        >>> @layerscope.track(path="runs/a", quiet=True)
        ... def train():
        ...     model = torch.nn.Linear(4, 1)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ...     for _ in range(3):
        ...         optimizer.zero_grad()
        ...         model(torch.ones(2, 4)).square().mean().backward()
        ...         optimizer.step()
        >>> train()
        >>> layerscope.open_run(train.path).scalars()["name"].tolist()
        ['loss', 'loss', 'loss']
    """
    chosen = parse_options(config, options, path)
    if function is None:
        return functools.partial(decorate, options=chosen)
    return decorate(function, chosen)
