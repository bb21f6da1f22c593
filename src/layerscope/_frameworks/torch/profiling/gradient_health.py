"""Summarises a model's gradients, as a recording would."""

from typing import Any

from torch import Tensor, nn

from layerscope._frameworks.torch.memory import UnreadableError, is_sparse, locate
from layerscope._frameworks.torch.profiling.feeding import backward
from layerscope._frameworks.torch.profiling.trials import Trainee
from layerscope._profile.gradient_health import health
from layerscope._summary.rows import Series, Tabulator
from layerscope._summary.sheet import Sheet


def present_gradients(model: nn.Module, source: str = "present") -> dict[str, Any] | None:
    """Return None if the model has no gradients."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    series: list[Series] = []
    sheet, unread = Sheet(), {}

    def add(kind: str, name: str, tensor: Tensor) -> None:
        _owner, address, code, count = locate(tensor)
        series.append(Series(len(series), kind, name, name.rpartition(".")[0]))
        implied = tensor.numel() - count if is_sparse(tensor) else 0
        sheet.add(0, series[-1], 0, address, code, count, implied_zeros=implied)

    if all(weight.grad is None for weight in weights.values()):
        return None
    for name, weight in weights.items():
        if weight.grad is None:
            unread[name] = "it has no gradient"
            continue
        try:
            add("weight", name, weight)
            add("grad", name, weight.grad)
        except UnreadableError as error:
            unread[name] = str(error)
    rows = Tabulator(series).table(sheet.collect(sheet.length)).to_pylist()
    return health(rows, unread, source)


def trial_gradients(trainee: Trainee) -> dict[str, Any] | None:
    with trainee.lent():
        backward(trainee.task(trainee.on_device(trainee.batches[0])))
        return present_gradients(trainee.model, "trial step")
