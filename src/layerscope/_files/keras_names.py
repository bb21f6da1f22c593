"""Keras 3 files number each layer's variables. This gives them back their names."""

import re

_STATISTICS = ("moving_mean", "moving_variance")
# By the layer's class, in snake case. Only lists that the count of variables settles are here.
_VARIABLES: dict[str, list[tuple[str, ...]]] = {
    r".*dense|conv\dd(_transpose)?|depthwise_conv\dd": [("kernel",), ("kernel", "bias")],
    r"separable_conv\dd": [
        ("depthwise_kernel", "pointwise_kernel"),
        ("depthwise_kernel", "pointwise_kernel", "bias"),
    ],
    r".*cell": [("kernel", "recurrent_kernel"), ("kernel", "recurrent_kernel", "bias")],
    r"embedding": [("embeddings",)],
    r"batch_normalization": [_STATISTICS, ("gamma", "beta", *_STATISTICS)],
    r"(layer|group)_normalization": [("gamma", "beta")],
    r"rms_normalization": [("scale",)],
    r"normalization": [("mean", "variance", "count")],
    r"p_re_lu": [("alpha",)],
}


def variable_name(clues: list[str], position: str, count: int) -> str:
    """``clues`` may name the layer's class, as ``dense_2`` does. Otherwise the number stays."""
    for pattern, choices in _VARIABLES.items():
        if any(re.fullmatch(rf"({pattern})(_\d+)?", clue) for clue in clues):
            for names in choices:
                if len(names) == count:
                    return {str(at): name for at, name in enumerate(names)}.get(position, position)
    return position
