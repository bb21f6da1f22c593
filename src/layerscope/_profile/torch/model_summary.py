"""Describes a PyTorch model from a dry run of one training step.

The dry run uses fake tensors, which have shapes but no memory, unless the model needs real values.
Without inputs, their shape is guessed from the model's first layer.
"""

import gc
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from layerscope._errors import LayerscopeError, LayerscopeWarning, UsageError
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.packed_layers import is_packed, packed_weights
from layerscope._frameworks.torch.quantised import real_count
from layerscope._frameworks.torch.structure import Layer, Structure, unwrap
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._profile.model_summary import ModelSummary
from layerscope._profile.torch import batch_adapter
from layerscope._profile.torch.batch_adapter import first_layer
from layerscope._profile.torch.internals import shapes_only
from layerscope._profile.torch.op_counter import OpCounter, size_of, weight_bytes
from layerscope._record.torch.trial_runs import copied_if_lazy, restored

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Usual sizes of a spatial axis, for 1D, 2D and 3D convolutions. The first that works is the guess.
_SIDES = {1: (128, 1024, 16000), 2: (224, 32, 28, 64, 128, 256, 96, 16, 8), 3: (32, 16, 64)}
# Sequence lengths to try.
_LENGTHS = (128, 32, 8)


def architecture(layers: Sequence[Layer]) -> str:
    """Guess the kind of model from its layers' types and names; see ``ModelSummary``."""

    def weights_in(*types: type) -> int:
        modules = (layer.module for layer in layers if isinstance(layer.module, types))
        return _count(weight for module in modules for weight in module.parameters())

    attends = any(word in layer.type.lower() for layer in layers for word in ("attention", "attn"))
    convolving, linear = weights_in(*_CONVOLUTIONS), weights_in(nn.Linear)
    if weights_in(nn.RNNBase, nn.RNNCellBase):
        return "recurrent"
    # Attention is often written by hand, in a class whose name does not say so.
    blocks = sum(isinstance(layer.module, nn.LayerNorm | nn.RMSNorm) for layer in layers) > 1
    names = (layer.path.rpartition(".")[2].lower() for layer in layers)
    projects = any(name in ("qkv", "q_proj", "query", "attn", "attention") for name in names)
    if (attends or (blocks and projects)) and convolving <= linear:
        return "transformer"
    if convolving:
        return "convolutional"
    return "mlp" if linear else "other"


def _position_counts(model: nn.Module) -> Iterator[int]:
    """Yield how many positions each position embedding has.

    A guessed sequence must not be longer. Fake tensors have no values, so the dry run would not
    notice an index past the end.
    """
    for path, module in model.named_modules():
        name = f"{path.rpartition('.')[2]} {type(module).__name__}".lower()
        if isinstance(module, nn.Embedding) and ("pos" in name or "wpe" in name):
            # In Transformers, RoBERTa's positions start after its padding index, and BART's at
            # an offset (BartLearnedPositionalEmbedding).
            padding = 0 if module.padding_idx is None else module.padding_idx + 1
            yield max(module.num_embeddings - getattr(module, "offset", padding), 1)


def input_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    """List shapes that the model may take, the likeliest first."""
    # Batch normalisation cannot train on one sample.
    batch = 2 if any("BatchNorm" in type(module).__name__ for module in model.modules()) else 1
    layer = first_layer(model)
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        lengths = dict.fromkeys(min([length, *_position_counts(model)]) for length in _LENGTHS)
        return [*((batch, length) for length in lengths), (batch,)]
    if isinstance(layer, _CONVOLUTIONS) and layer.in_channels:
        count = len(layer.kernel_size)
        return [(batch, layer.in_channels, *[side] * count) for side in _SIDES[count]]
    if isinstance(layer, nn.RNNBase):
        leading = (batch, _LENGTHS[1]) if layer.batch_first else (_LENGTHS[1], batch)
        return [(*leading, layer.input_size)]
    sizes = (getattr(layer, name, 0) for name in ("in_features", "embed_dim", "input_size"))
    width = next(filter(None, sizes), 0)
    return [(batch, width), (batch, _LENGTHS[1], width)] if width else []


# What a model raises for an input of the wrong shape, or for one that has no values.
_INPUT_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError)
_RUN_COLUMNS = ["calls", "output_shape", "output_bytes", "activation_bytes", "flops"]


class _DryRun(NamedTuple):
    """What a dry run measured. ``rows`` has a dict for each layer, from ``OpCounter.rows``."""

    rows: list[dict[str, Any]]
    flops: int | None
    training_flops: int | None
    memory: dict[str, int | None]
    made_up_loss: bool


def summarize_module(
    model: nn.Module, inputs: Any, loss_fn: Callable[..., Any] | None, optimizer: Any
) -> ModelSummary:
    """Return a model's summary from a dry run of one step, for ``layerscope.summarize``."""
    batch_adapter.check_optimizer(optimizer, model)
    original, batch, notes = model, None, []
    model, (optimizer, loss_fn) = copied_if_lazy(model, (optimizer, loss_fn))
    if inputs is not None:
        batch = _one_batch(model, inputs)
    if model is not original:
        if batch is None:
            raise UsageError("A lazy layer has no size until it runs. Pass inputs.")
        with restored(), torch.no_grad():
            batch_adapter.ModelWithLoss(model).forward(
                batch_adapter.moved(batch, batch_adapter.device_of(model))
            )
    layers = list(Structure({"": model}).layers.values())
    packed = [layer.module for layer in layers if is_packed(layer.module)]
    holders = {id(inner) for module in packed for inner in list(module.modules())[1:]}
    layers = [layer for layer in layers if id(layer.module) not in holders]

    def dry_run(batch: Any, real: bool = False) -> _DryRun:
        # Packed weights have no fake counterparts.
        return _dry_run(model, layers, batch, loss_fn, optimizer, real or bool(packed))

    def dry_run_or_real(batch: Any) -> _DryRun:
        try:
            return dry_run(batch)
        except _INPUT_ERRORS as error:
            if isinstance(error, LayerscopeError) and error.__cause__ is None:
                raise
        notes.append("The step needs real values, so it was run once, and then undone.")
        return dry_run(batch, real=True)

    if batch is None:
        batch, found = _guess_input(model, dry_run)
        if found is None:
            notes.append("No input could be guessed. Pass inputs for shapes, work and activations.")
            found = dry_run_or_real(None)
    else:
        found = dry_run_or_real(batch)
    if packed:
        notes.append("The model has packed weights, so the step was run once, and then undone.")
    if found.made_up_loss:
        notes.append("The output's mean stood in for a loss, whose own memory is left out.")
    first = batch_adapter.first_tensor(batch)
    return ModelSummary(
        name=layers[0].type,
        architecture=architecture(layers),
        parameters=_count(model.parameters()) + sum(map(_packed_count, packed)),
        trainable_parameters=_count(p for p in model.parameters() if p.requires_grad),
        layer_types=dict(Counter(layer.type for layer in layers if _computes(layer)).most_common()),
        layers=_layer_table(layers, found.rows),
        input_shape=None if first is None else tuple(first.shape),
        input_guessed=inputs is None,
        flops=found.flops,
        training_flops=found.training_flops,
        optimizer="Adam" if optimizer is None else type(optimizer).__name__,
        memory=found.memory,
        notes=tuple(notes),
    )


def _one_batch(model: nn.Module, inputs: Any) -> Any:
    """Return one batch of tensors from a shape, a batch or a loader."""
    if batch_adapter.is_shape(inputs):
        return batch_adapter.made_up_batch(model, inputs)
    # A list of tensors is one batch, since a DataLoader gives each (input, target) as a list.
    if not (isinstance(inputs, list) and batch_adapter.is_one_batch(tuple(inputs))):
        with restored(inputs):
            inputs = next(iter(batch_adapter.RepeatedBatches(inputs)))
    return batch_adapter.as_tensors(inputs)


def _guess_input(
    model: nn.Module, dry_run: Callable[[Any], _DryRun]
) -> tuple[Tensor | None, _DryRun | None]:
    """Return the first guessed input that the model takes, and its dry run, or two Nones."""
    for shape in input_shapes(unwrap(model)):
        batch = batch_adapter.made_up_batch(model, shape)
        try:
            return batch, dry_run(batch)
        except _INPUT_ERRORS:
            continue
    return None, None


def _dry_run(
    model: nn.Module,
    layers: list[Layer],
    batch: Any,
    loss_fn: Callable[..., Any] | None,
    optimizer: Optimizer | None,
    real: bool,
) -> _DryRun:
    """Take one training step, count its work and memory, and undo it.

    Tensors are fake unless ``real`` is set. Without a batch, the gradients are zeros and only the
    optimizer steps.
    """
    task = batch_adapter.ModelWithLoss(model, loss_fn, any_loss=True)
    device = batch_adapter.device_of(model)
    weights = weight_bytes(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    has_sparse_adam = optimizer is None or isinstance(optimizer, torch.optim.SparseAdam)
    if optimizer is None and trained:
        optimizer = torch.optim.Adam(trained)
    with ExitStack() as stack:
        stack.enter_context(restored(model, optimizer, loss_fn, values=real))
        stack.enter_context(torch.enable_grad())
        if not model.training:
            model.train()
        if not real:
            to_fake = stack.enter_context(shapes_only())
            _swap_in_fakes(to_fake, [model, loss_fn], optimizer)
            batch = batch_adapter.moved(batch, to_fake)
        if optimizer is not None:
            optimizer.state = defaultdict(dict)
        batch = batch_adapter.moved(batch, device)
        counter = stack.enter_context(OpCounter(layers))
        rows, flops, activations = [], None, None
        if batch is None:
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        else:
            with counter.by_layer():
                loss = task(batch) if trained else task.forward(batch)
            rows, flops, activations = counter.rows(), counter.flops, counter.live
            if isinstance(loss, Tensor):
                batch_adapter.backward(loss)
            del loss
        training_flops = None if batch is None else counter.flops
        gradients = size_of(weight.grad for weight in model.parameters() if weight.grad is not None)
        passes, before = counter.peak, counter.live
        counter.peak = before
        sparse = _take_sparse_gradients(optimizer) if optimizer and has_sparse_adam else []
        if optimizer is not None:
            optimizer.step()
        moments = 2 * size_of(weight for weight, _ in sparse)
        state, inputs = counter.live - before + moments, size_of(tensors_in(batch))
        memory = {
            "weights": weights,
            "gradients": gradients,
            "optimizer_state": state,
            "optimizer_temporaries": counter.peak - counter.live,
            "inputs": None if batch is None else inputs,
            "activations": activations,
            # From the second step on, the optimizer's state is held during both passes too.
            "peak": weights + inputs + max(passes + state, counter.peak + moments),
        }
    if not real:
        _warn_if_kept(counter)
    return _DryRun(rows, flops, training_flops, memory, task.made_up_loss)


def _take_sparse_gradients(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """Remove the sparse gradients, and return each with its weight.

    Adam refuses them, and SparseAdam needs real values. The caller adds SparseAdam's state, which
    is two moments of each weight, by calculation.
    """
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    taken = [(w, w.grad) for w in weights if w.grad is not None and w.grad.is_sparse]
    for weight, _ in taken:
        weight.grad = None
    return taken


def _warn_if_kept(counter: OpCounter) -> None:
    """Warn if a fake tensor from the dry run is still alive, since it would break training."""
    if counter.held_by_layers():
        gc.collect()
    if counter.held_by_layers():
        message = (
            "Something outside the model, such as a hook or a global cache, kept a tensor from "
            "summarize's dry run. That tensor has no values: clear it before training."
        )
        warnings.warn(message, LayerscopeWarning, stacklevel=2)


def _swap_in_fakes(
    to_fake: Callable[[Tensor], Tensor], owners: list[Any], optimizer: Optimizer | None
) -> None:
    """Replace the tensors of these modules, and the optimizer's weights, with fake ones."""
    for owner in owners:
        for module in owner.modules() if isinstance(owner, nn.Module) else ():
            if isinstance(module, torch.jit.ScriptModule):
                raise RuntimeError("TorchScript keeps its tensors to itself.")
            tables: list[Any] = [internals.own_parameters(module), internals.own_buffers(module)]
            for table in (*tables, vars(module)):
                table.update({k: to_fake(t) for k, t in table.items() if isinstance(t, Tensor)})
    for group in optimizer.param_groups if optimizer else ():
        group["params"] = list(map(to_fake, group["params"]))
        # PyTorch picks foreach for real weights on a GPU, but not for fake ones, and it needs more
        # temporary memory. See _default_to_fused_or_foreach in torch/optim/optimizer.py.
        chosen = group.get("foreach", False) is not None or group.get("fused")
        if not chosen and any(weight.is_cuda for weight in group["params"]):
            group["foreach"] = True


def _count(weights: Iterable[Tensor]) -> int:
    """Return the number of elements in these weights."""
    return sum(map(real_count, weights))


def _packed_count(module: nn.Module) -> int:
    return _count(packed_weights(module).values())


def _computes(layer: Layer) -> bool:
    """Return whether a layer is more than a container: it is a leaf, or has its own weights."""
    own = layer.module.parameters(recurse=False)
    return layer.leaf or is_packed(layer.module) or any(True for _ in own)


def _layer_table(layers: list[Layer], rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Return the table ``ModelSummary.layers``.

    A tied weight counts under the first layer that has it, so that the column adds up.
    """
    seen: set[int] = set()
    described = []
    for layer in layers:
        # A leaf's children, if any, are parametrizations, whose weights count as its own.
        own = [w for w in layer.module.parameters(recurse=layer.leaf) if id(w) not in seen]
        seen.update(map(id, own))
        trainable = _count(weight for weight in own if weight.requires_grad)
        count = _count(own) + _packed_count(layer.module)
        described.append((layer.path, layer.type, count, trainable))
    table = pd.DataFrame(described, columns=["layer", "type", "parameters", "trainable"])
    run = pd.DataFrame(rows or [dict.fromkeys(_RUN_COLUMNS)] * len(layers))
    return pd.concat([table, run], axis=1)
