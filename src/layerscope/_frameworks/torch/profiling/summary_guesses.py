"""Guesses a model's kind and its input from its layers."""

from collections.abc import Iterator, Sequence

from torch import nn

from layerscope._frameworks.torch.profiling.feeding import first_layer
from layerscope._frameworks.torch.structure import Layer

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Usual lengths of a side, by the number of sides. The first that the model takes is the guess.
_SIDES = {1: (128, 1024, 16000), 2: (224, 32, 28, 64, 128, 256, 96, 16, 8), 3: (32, 16, 64)}
_LENGTHS = (128, 32, 8)


def architecture(layers: Sequence[Layer]) -> str:
    def weights_in(*types: type) -> int:
        modules = (layer.module for layer in layers if isinstance(layer.module, types))
        return sum(weight.numel() for module in modules for weight in module.parameters())

    attends = any(word in layer.type.lower() for layer in layers for word in ("attention", "attn"))
    convolving, linear = weights_in(*_CONVOLUTIONS), weights_in(nn.Linear)
    if weights_in(nn.RNNBase, nn.RNNCellBase):
        return "recurrent"
    # Attention is often written out in a block that has no telling name.
    blocks = sum(isinstance(layer.module, nn.LayerNorm | nn.RMSNorm) for layer in layers) > 1
    names = (layer.path.rpartition(".")[2].lower() for layer in layers)
    projects = any(name in ("qkv", "q_proj", "query", "attn", "attention") for name in names)
    if (attends or (blocks and projects)) and convolving <= linear:
        return "transformer"
    if convolving:
        return "convolutional"
    return "mlp" if linear else "other"


def _positions(model: nn.Module) -> Iterator[int]:
    """Yield the length of each table of positions. Shapes alone show no index past its end."""
    for path, module in model.named_modules():
        name = f"{path.rpartition('.')[2]} {type(module).__name__}".lower()
        if isinstance(module, nn.Embedding) and ("pos" in name or "wpe" in name):
            # RoBERTa counts on from its padding index, and BART from an offset.
            padding = 0 if module.padding_idx is None else module.padding_idx + 1
            yield max(module.num_embeddings - getattr(module, "offset", padding), 1)


def input_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    """List shapes that the model may take, the likeliest first."""
    # Batch normalisation cannot train on one sample.
    batch = 2 if any("BatchNorm" in type(module).__name__ for module in model.modules()) else 1
    layer = first_layer(model)
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        lengths = dict.fromkeys(min([length, *_positions(model)]) for length in _LENGTHS)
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
