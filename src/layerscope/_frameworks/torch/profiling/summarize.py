"""Describes a PyTorch model by rehearsing a training step, if possible on shapes alone."""

import gc
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from layerscope._errors import LayerscopeError, LayerscopeWarning, UsageError
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.leaves import tensors_in
from layerscope._frameworks.torch.profiling import feeding
from layerscope._frameworks.torch.profiling.internals import shapes_only
from layerscope._frameworks.torch.profiling.ledger import Ledger, size_of
from layerscope._frameworks.torch.profiling.restoring import copied_if_lazy, restored
from layerscope._frameworks.torch.profiling.summary_guesses import architecture, input_shapes
from layerscope._frameworks.torch.structure import Layer, Structure, unwrap
from layerscope._profile.summary import ModelSummary

# What a model raises for an input of the wrong shape, or for one that has no values.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError)
_RUN_COLUMNS = ["calls", "output_shape", "output_bytes", "activation_bytes", "flops"]


class _Rehearsal(NamedTuple):
    rows: list[dict[str, Any]]
    flops: int | None
    training_flops: int | None
    memory: dict[str, int | None]
    made_up_loss: bool


def summarize_module(
    model: nn.Module, inputs: Any, loss_fn: Callable[..., Any] | None, optimizer: Any
) -> ModelSummary:
    feeding.check_optimizer(optimizer, model)
    original, batch, notes = model, None, []
    model, (optimizer, loss_fn) = copied_if_lazy(model, (optimizer, loss_fn))
    if inputs is not None:
        batch = _one_batch(model, inputs)
    if model is not original:
        if batch is None:
            raise UsageError("A lazy layer has no size until it runs. Pass inputs.")
        with restored(), torch.no_grad():
            feeding.Task(model).forward(feeding.moved(batch, feeding.device_of(model)))
    layers = list(Structure({"": model}).layers.values())

    def rehearse(batch: Any, real: bool = False) -> _Rehearsal:
        return _rehearse(model, layers, batch, loss_fn, optimizer, real)

    def rehearse_anyhow(batch: Any) -> _Rehearsal:
        try:
            return rehearse(batch)
        except _REFUSALS as error:
            if isinstance(error, LayerscopeError) and error.__cause__ is None:
                raise
        notes.append("The step needs real values, so it was run once, and then undone.")
        return rehearse(batch, real=True)

    if batch is None:
        batch, found = _guess(model, rehearse)
        if found is None:
            notes.append("No input could be guessed. Pass inputs for shapes, work and activations.")
            found = rehearse_anyhow(None)
    else:
        found = rehearse_anyhow(batch)
    if found.made_up_loss:
        notes.append("The output's mean stood in for a loss, whose own memory is left out.")
    first = feeding.first_tensor(batch)
    return ModelSummary(
        name=layers[0].type,
        architecture=architecture(layers),
        parameters=_count(model.parameters()),
        trainable_parameters=_count(p for p in model.parameters() if p.requires_grad),
        layer_types=dict(Counter(layer.type for layer in layers if _works(layer)).most_common()),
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
    if feeding.is_shape(inputs):
        return feeding.made_up_batch(model, inputs)
    # A DataLoader gives each pair as a list.
    if not (isinstance(inputs, list) and feeding.is_one_batch(tuple(inputs))):
        with restored(inputs):
            inputs = next(iter(feeding.Feed(inputs)))
    return feeding.as_tensors(inputs)


def _guess(
    model: nn.Module, rehearse: Callable[[Any], _Rehearsal]
) -> tuple[Tensor | None, _Rehearsal | None]:
    for shape in input_shapes(unwrap(model)):
        batch = feeding.made_up_batch(model, shape)
        try:
            return batch, rehearse(batch)
        except _REFUSALS:
            continue
    return None, None


def _rehearse(
    model: nn.Module,
    layers: list[Layer],
    batch: Any,
    loss_fn: Callable[..., Any] | None,
    optimizer: Optimizer | None,
    real: bool,
) -> _Rehearsal:
    """Take one step. Without a batch, only the optimizer does."""
    task, device = feeding.Task(model, loss_fn, any_loss=True), feeding.device_of(model)
    weights = size_of([*model.parameters(), *model.buffers()])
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
            twin = stack.enter_context(shapes_only())
            _swap_in_twins(twin, [model, loss_fn], optimizer)
            batch = feeding.moved(batch, twin)
        if optimizer is not None:
            optimizer.state = defaultdict(dict)
        batch = feeding.moved(batch, device)
        ledger = stack.enter_context(Ledger(layers))
        rows, flops, activations = [], None, None
        if batch is None:
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        else:
            with ledger.following_layers():
                loss = task(batch) if trained else task.forward(batch)
            rows, flops, activations = ledger.rows(), ledger.flops, ledger.live
            if isinstance(loss, Tensor):
                feeding.backward(loss)
            del loss
        training_flops = None if batch is None else ledger.flops
        gradients = size_of(weight.grad for weight in model.parameters() if weight.grad is not None)
        passes, before = ledger.peak, ledger.live
        ledger.peak = before
        sparse = _take_sparse_gradients(optimizer) if optimizer and has_sparse_adam else []
        if optimizer is not None:
            optimizer.step()
        moments = 2 * size_of(weight for weight, _ in sparse)
        state, inputs = ledger.live - before + moments, size_of(tensors_in(batch))
        memory = {
            "weights": weights,
            "gradients": gradients,
            "optimizer_state": state,
            "optimizer_temporaries": ledger.peak - ledger.live,
            "inputs": None if batch is None else inputs,
            "activations": activations,
            # From the second step on, the state is there during the passes too.
            "peak": weights + inputs + max(passes + state, ledger.peak + moments),
        }
    if not real:
        _warn_if_kept(ledger)
    return _Rehearsal(rows, flops, training_flops, memory, task.made_up_loss)


def _take_sparse_gradients(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """Adam refuses them, and SparseAdam needs values. Its state is two moments of each weight."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    taken = [(w, w.grad) for w in weights if w.grad is not None and w.grad.is_sparse]
    for weight, _ in taken:
        weight.grad = None
    return taken


def _warn_if_kept(ledger: Ledger) -> None:
    if ledger.held_by_layers():
        gc.collect()
    if ledger.held_by_layers():
        message = (
            "Something outside the model, such as a hook or a global cache, kept a tensor from "
            "summarize's rehearsal. That tensor has no values: clear it before training."
        )
        warnings.warn(message, LayerscopeWarning, stacklevel=2)


def _swap_in_twins(
    twin: Callable[[Tensor], Tensor], owners: list[Any], optimizer: Optimizer | None
) -> None:
    for owner in owners:
        for module in owner.modules() if isinstance(owner, nn.Module) else ():
            if isinstance(module, torch.jit.ScriptModule):
                raise RuntimeError("TorchScript keeps its tensors to itself.")
            tables: list[Any] = [internals.own_parameters(module), internals.own_buffers(module)]
            for table in (*tables, vars(module)):
                table.update({k: twin(t) for k, t in table.items() if isinstance(t, Tensor)})
    for group in optimizer.param_groups if optimizer else ():
        group["params"] = list(map(twin, group["params"]))
        # PyTorch chooses this for real weights on a GPU, and its temporaries are larger.
        chosen = group.get("foreach", False) is not None or group.get("fused")
        if not chosen and any(weight.is_cuda for weight in group["params"]):
            group["foreach"] = True


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _works(layer: Layer) -> bool:
    return layer.leaf or any(True for _ in layer.module.parameters(recurse=False))


def _layer_table(layers: list[Layer], rows: list[dict[str, Any]]) -> pd.DataFrame:
    """A tied weight counts under the first layer that has it, so that the column adds up."""
    seen: set[int] = set()
    described = []
    for layer in layers:
        # A leaf's children, if any, only compute its weights.
        own = [w for w in layer.module.parameters(recurse=layer.leaf) if id(w) not in seen]
        seen.update(map(id, own))
        trainable = _count(weight for weight in own if weight.requires_grad)
        described.append((layer.path, layer.type, _count(own), trainable))
    table = pd.DataFrame(described, columns=["layer", "type", "parameters", "trainable"])
    run = pd.DataFrame(rows or [dict.fromkeys(_RUN_COLUMNS)] * len(layers))
    return pd.concat([table, run], axis=1)
