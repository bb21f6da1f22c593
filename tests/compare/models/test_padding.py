"""Ports on padded batches. The oracle is that the two models agree on every real token, or not."""

import copy

import keras
import numpy as np
import pytest
import torch
import transformers
from torch import nn

from layerscope import compare_models

# The batch, the tokens and the heads' width are all 4, so shapes give nothing away.
RIGHT = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]])
LEFT = RIGHT.flip(1)
N = 4


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Attention(nn.Module):
    """Attention whose code varies in what it makes of the padding."""

    def __init__(self, fill=None, ignores=False, scale=0.5):
        super().__init__()
        self.fill, self.ignores, self.scale = fill, ignores, scale
        self.query, self.softmax, self.flat = nn.Linear(N, N), nn.Softmax(-1), nn.Linear(N, N)

    def forward(self, x, attention_mask, memory=None):
        memory = x if memory is None else memory
        scores = self.query(x) @ memory.mT * self.scale
        if not self.ignores:
            scores = scores.masked_fill(attention_mask[:, None] == 0, -1e9)
        weights = self.softmax(scores)
        if self.fill is not None and memory is x:
            weights = weights.masked_fill(attention_mask[..., None] == 0, self.fill)
        flat = self.flat((weights @ memory).flatten(0, 1))
        return {"flat": flat, "weights": weights, "cache": flat.view(N, 1, N, N)}


def pair(**port):
    reference, target = Attention(), Attention(**port)
    target.load_state_dict(reference.state_dict())
    return target, reference


@pytest.mark.parametrize("mask", [LEFT, RIGHT], ids=["left", "right"])
@pytest.mark.parametrize("form", [dict, transformers.BatchEncoding, lambda d: tuple(d.values())])
@pytest.mark.parametrize("fill", [0.0, float("nan")])
def test_a_port_may_differ_in_the_padding(mask, form, fill):
    result = compare_models(
        *pair(fill=fill), form({"x": torch.randn(N, N, N), "attention_mask": mask})
    )
    assert result.passed, result
    assert "masked out the padding, 6 of 16 positions in attention_mask" in repr(result)
    assert result.table.set_index("name")["masked"]["[flat]"] == 6 * N
    assert result.end_to_end["error"].max() < 1e-6


def test_gradients_start_from_the_real_tokens():
    inputs = torch.randn(N, N, N), LEFT
    result = compare_models(*pair(fill=0.0), inputs, backward=True)
    assert result.passed, result
    assert "grad" in set(result.table["kind"])


@pytest.mark.parametrize("fault", [{"ignores": True}, {"scale": 0.501}])
def test_a_port_that_is_wrong_on_real_tokens_fails(fault):
    assert not compare_models(*pair(fill=0.0, **fault), (torch.randn(N, N, N), LEFT))


@pytest.mark.parametrize(("example", "token"), [(1, 2), (2, 3), (3, 1)])
@pytest.mark.parametrize("feature", [0, 3])
def test_one_wrong_real_value_fails(example, token, feature):
    target, reference = pair(fill=0.0)
    error = torch.zeros(N, N, N)
    error[example, token, feature] = 0.01
    target.flat.register_forward_hook(lambda _, args, out: out + error.flatten(0, 1))
    result = compare_models(target, reference, (torch.randn(N, N, N), LEFT))
    assert result.first_divergence.layer == "flat"


def test_the_keys_padding_does_not_excuse_queries_of_the_same_length():
    target, reference = pair()
    error = (LEFT == 0).flatten()[:, None] * 0.01
    target.flat.register_forward_hook(lambda _, args, out: out + error)
    inputs = {"x": torch.randn(N, N, N), "attention_mask": LEFT, "memory": torch.randn(N, N, N)}
    assert not compare_models(target, reference, inputs)


def test_padding_that_reaches_a_real_token_is_not_excused():
    class Pooled(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, attention_mask):
            return self.inner(x, attention_mask)["flat"].view(N, N, N).mean(1)

    assert not compare_models(*map(Pooled, pair(fill=0.0)), (torch.randn(N, N, N), RIGHT))


@pytest.mark.slow
def test_eager_and_fused_attention_agree_on_a_left_padded_batch():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    fused = transformers.LlamaForCausalLM(config).eval()
    eager = copy.deepcopy(fused)
    eager.set_attn_implementation("eager")
    inputs = {"input_ids": torch.randint(32, (N, N)), "attention_mask": LEFT}
    for target, reference, dtype in ((eager, fused, torch.bfloat16), (fused, eager, torch.float32)):
        result = compare_models(copy.deepcopy(target).to(dtype), reference, inputs, backward=True)
        assert result.passed, result
        assert "masked out" in repr(result)


@pytest.mark.slow
def test_padding_may_go_to_other_experts():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "num_local_experts": 4, "initializer_range": 0.3}
    config = transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    fused = transformers.MixtralModel(config).eval()
    eager = copy.deepcopy(fused)
    eager.set_attn_implementation("eager")
    inputs = {"input_ids": torch.randint(32, (N, N)), "attention_mask": LEFT}
    assert compare_models(eager, fused, inputs)
    eager.layers[0].mlp.experts.down_proj.data *= 1.01
    assert compare_models(eager, fused, inputs).first_divergence.layer == "layers.0.mlp.experts"


@pytest.mark.slow
def test_an_encoder_and_a_decoder_each_have_their_mask():
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.3}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    config = transformers.BartConfig(vocab_size=32, encoder_layers=1, decoder_layers=1, **sizes)
    fused = transformers.BartModel(config).eval()
    eager = copy.deepcopy(fused)
    eager.set_attn_implementation("eager")
    inputs = {"input_ids": torch.randint(32, (N, N)), "attention_mask": RIGHT}
    inputs |= {"decoder_input_ids": torch.randint(32, (N, N)), "decoder_attention_mask": LEFT}
    result = compare_models(eager, fused, inputs)
    assert result.passed, result
    assert "in attention_mask and 6 of 16 positions in decoder_attention_mask" in repr(result)
    # These are real tokens of the decoder, though the encoder has padding there.
    error = ((RIGHT == 0) & (LEFT == 1))[..., None] * torch.randn(16) / 100
    eager.decoder.layers[0].fc2.register_forward_hook(lambda _, args, out: out + error)
    assert compare_models(eager, fused, inputs).first_divergence.layer == "decoder.layers.0.fc2"


@pytest.mark.slow
@pytest.mark.parametrize("as_list", [False, True])
def test_keras_padding_mask(as_list):
    def build(zeroes):
        x, mask = keras.Input((N, N), name="x"), keras.Input((N,), name="padding_mask")
        y = keras.layers.Dense(N, name="dense")(x)
        y = y * mask[..., None] if zeroes else y + 0 * mask[..., None]
        inputs = [x, mask] if as_list else {"x": x, "padding_mask": mask}
        return keras.Model(inputs, keras.layers.Dense(N, name="head")(y))

    target, reference = build(True), build(False)
    target.set_weights(reference.get_weights())
    inputs = {"x": torch.randn(N, N, N).numpy(), "padding_mask": RIGHT.numpy().astype(np.float32)}
    inputs = list(inputs.values()) if as_list else inputs
    result = compare_models(target, reference, inputs)
    assert result.passed, result
    assert "padding_mask" in repr(result)
    target.get_layer("head").bias.assign(np.full(N, 0.01))
    assert compare_models(target, reference, inputs).first_divergence.layer == "head"
