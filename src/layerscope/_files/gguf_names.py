"""Undoes what llama.cpp's ``convert_hf_to_gguf.py`` does to a Hugging Face model's weights.

Other architectures than those listed here keep llama.cpp's names, since many have their values
changed in ways of their own.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from layerscope._files.source import Array
from layerscope._files.streamed import Streamed

# Mistral and SmolLM are stored as "llama" too.
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_OUTER_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_BLOCK_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def original_tensors(
    tensors: Mapping[str, Streamed], metadata: Mapping[str, Any]
) -> dict[str, Streamed] | None:
    """Return the tensors as Transformers names and orders them, if the architecture is known."""
    if (architecture := metadata.get("general.architecture")) not in _ARCHITECTURES:
        return None
    queries = metadata.get("llama.attention.head_count")
    heads = {"attn_q": queries, "attn_k": metadata.get("llama.attention.head_count_kv", queries)}
    original = {}
    for name, tensor in tensors.items():
        block, layer, kind = found.groups() if (found := _NAME.fullmatch(name)) else (None, "", "")
        if architecture == "llama" and layer in heads:
            if (ordered := _unpermuted(tensor, heads[layer])) is None:
                layer = ""
            else:
                tensor = ordered
        if block is None and layer in _OUTER_LAYERS:
            name = f"{_OUTER_LAYERS[layer]}.{kind}"
        elif block is not None and layer in _BLOCK_LAYERS:
            name = f"model.layers.{block}.{_BLOCK_LAYERS[layer]}.{kind}"
        original[name] = tensor
    return original if len(original) == len(tensors) else None


def _unpermuted(tensor: Streamed, heads: Any) -> Streamed | None:
    """Part each head's rows into two halves, which llama.cpp interleaves for its rotary pairs."""
    shape, size = tensor.info.shape, tensor.info.size
    if type(heads) is not int or heads <= 0 or not (shape and size) or shape[0] % (2 * heads):
        return None

    def pieces() -> Iterator[Array]:
        for head in tensor.blocks(size // heads):
            yield head.reshape(shape[0] // heads // 2, 2, -1).swapaxes(0, 1).reshape(-1)

    return Streamed(tensor.info, pieces)
