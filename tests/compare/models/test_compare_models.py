import copy
import random

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import layerscope
from benchmarks import ports
from benchmarks.workloads import GPT
from layerscope import LayerscopeError, compare_models

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp():
    layers = nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.Linear(32, 4)
    return nn.Sequential(*layers), torch.randn(4, 8, 32)


def resnet():
    layers = nn.Conv2d(3, 8, 3), ports.Residual(8), nn.Dropout(0.3), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 5)), torch.randn(8, 3, 32, 32)


def lstm():
    layers = {"embed": nn.Embedding(9, 16), "rnn": nn.LSTM(16, 16, 2), "out": nn.Linear(16, 3)}
    model = Apply(lambda m, ids: m.out(m.rnn(m.embed(ids))[0]), **layers)
    return model, torch.randint(9, (30, 4))


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(2, 8, 32)


def tokens():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": torch.randint(99, (2, 12)), "attention_mask": mask}


def bert():
    config = transformers.BertConfig(**SIZES, intermediate_size=64, initializer_range=0.2)
    return transformers.BertModel(config), tokens()


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=64, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval(), tokens()


def gpt():
    return GPT(32, 2, 2, 16), torch.randint(256, (2, 16))


def blamed(result):
    assert not result.passed
    return result.first_divergence.layer


def assert_passes(result):
    assert result.passed, result


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, torch.float64])
@pytest.mark.parametrize("build", [mlp, resnet, lstm, encoder, bert, llama, gpt])
def test_healthy_copies_pass(build, dtype):
    model, inputs = build()
    assert_passes(compare_models(copy.deepcopy(model).to(dtype), model, inputs, backward=True))


def test_the_reference_may_be_the_narrow_one():
    model, inputs = llama()
    assert_passes(compare_models(model, copy.deepcopy(model).bfloat16(), inputs))


@pytest.mark.slow
@pytest.mark.parametrize("build", [resnet, llama])
def test_an_autocast_wrapper_passes(build):
    def forward(self, *args, **kwargs):
        with torch.autocast("cpu", BF16):
            return self.net(*args, **kwargs)

    model, inputs = build()
    result = compare_models(Apply(forward, net=copy.deepcopy(model)), model, inputs, backward=True)
    assert_passes(result)
    assert len(result.table) > 20


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_channels_last_passes(dtype):
    model, x = resnet()
    target = copy.deepcopy(model).to(dtype, memory_format=torch.channels_last)
    assert_passes(compare_models(target, model, x, backward=True))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("build", [bert, llama])
def test_attention_kernels_agree_and_a_wrong_scale_is_named(build, dtype):
    model, inputs = build()
    target = copy.deepcopy(model.eval()).to(dtype)
    model.set_attn_implementation("eager")
    assert_passes(compare_models(target, model, inputs, backward=True))
    assert_passes(compare_models(model, target, inputs))
    path, attention = [item for item in target.named_modules() if hasattr(item[1], "scaling")][-1]
    attention.scaling *= 1.2
    assert blamed(compare_models(target, model, inputs)) == path


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(
    ("path", "plant"),
    [
        ("2", ports.swap(lambda _: nn.SiLU())),
        ("1", ports.assign("eps", 0.05)),
        ("3", ports.transpose),
        ("3", ports.drop_bias),
        ("2", ports.swap(ports.Cancelling)),
    ],
)
def test_only_the_changed_layer_fails(path, plant, dtype):
    model, x = mlp()
    target = copy.deepcopy(model)
    plant(target, path)
    result = compare_models(target.to(dtype), model, x)
    assert blamed(result) == path
    assert list(result.table.name[~result.table.passed]) == [path]


@pytest.mark.slow
def test_cancellation_in_code_that_both_models_share():
    model, x = mlp()
    model[2] = ports.Cancelling(model[2])
    result = compare_models(copy.deepcopy(model).bfloat16(), model, x)
    assert blamed(result) == "2"
    assert "cancel" in result.first_divergence.reason


@pytest.mark.slow
def test_huge_values_neither_alarm_nor_hide():
    model = nn.Sequential(Apply(lambda _, x: x * 2), nn.LayerNorm(64), nn.Linear(64, 64))
    x = torch.randn(16, 64)
    x[:, 3], x[0] = 3000, x[0] * 500
    target = copy.deepcopy(model).bfloat16()
    assert_passes(compare_models(target, model, x))
    target[0].function = lambda _, x: x * 2 + 0.3
    assert blamed(compare_models(target, model, x)) == "0"


@pytest.mark.slow
def test_a_parent_is_blamed_for_its_own_code():
    inner = Apply(lambda m, x: x + m.b(F.relu(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    model, x = nn.Sequential(nn.Linear(8, 8), inner), torch.randn(9, 8)
    target = copy.deepcopy(model).bfloat16()
    for wrong in (lambda m, x: m.b(F.relu(m.a(x))), lambda m, x: x + m.b(F.gelu(m.a(x)))):
        target[1].function = wrong
        assert blamed(compare_models(target, model, x)) == "1"


@pytest.mark.slow
def test_an_in_place_layer_that_spoils_a_residual_is_noticed():
    model, x = Apply(lambda m, x: m.act(x) + x, act=nn.ReLU()), torch.randn(9, 8)
    target = copy.deepcopy(model)
    target.act.inplace = True
    assert not compare_models(target, model, x)
    assert x.min() < 0


@pytest.mark.slow
def test_a_cache_among_the_inputs_is_copied():
    model, inputs = llama()
    cache = model(inputs["input_ids"]).past_key_values
    step = {"input_ids": torch.tensor([[1], [2]]), "past_key_values": cache}
    assert_passes(compare_models(copy.deepcopy(model).bfloat16(), model, step))
    assert cache.get_seq_length() == 12


@pytest.mark.slow
def test_renamed_missing_and_extra_layers():
    a, b, norm, x = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), torch.randn(5, 8)
    model = Apply(lambda m, x: m.b(m.norm(m.a(x))), a=a, norm=norm, b=b)
    renamed = Apply(lambda m, x: m.b(m.norm(m.c(x))), c=copy.deepcopy(a), norm=norm, b=b)
    assert "only the target has 'c'" in str(compare_models(renamed, model, x))
    ports.transpose(renamed, "c")
    result = compare_models(renamed, model, x, rename={"c": "a"})
    assert (blamed(result), result.notes) == ("c", ())
    without = Apply(lambda m, x: m.b(m.a(x)), a=a, b=b)
    assert blamed(compare_models(without, model, x)) == "norm"
    assert blamed(compare_models(model, without, x)) == "norm"


@pytest.mark.slow
def test_a_missing_or_misshapen_output_fails():
    x, both = torch.randn(4, 4), Apply(lambda _, x: {"a": x, "b": -x})
    assert not compare_models(Apply(lambda _, x: {"a": x}), both, x)
    assert not compare_models(Apply(lambda _, x: {"a": x, "b": -x[0]}), both, x)
    assert not compare_models(Apply(lambda _, x: None), Apply(lambda _, x: None), x)
    assert_passes(compare_models(Apply(lambda _, x: (x, -x)), both, x))


@pytest.mark.slow
def test_nan_and_overflow_are_named_where_they_begin():
    model, x = mlp()
    target = copy.deepcopy(model)
    target[3].weight.data[0, 0] = torch.nan
    assert blamed(compare_models(target, model, x)) == "3"
    assert blamed(compare_models(model, target, x)) == "3"
    model[0].weight.data *= 1e5
    result = compare_models(copy.deepcopy(model).half(), model, x)
    assert blamed(result) == "0"
    assert "overflow float16" in result.first_divergence.reason


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(
    "wrong",
    [
        lambda _, x: F.gelu(x).detach(),
        lambda _, x: F.gelu(x).detach() + (x - x.detach()),
        lambda _, x: 2 * F.gelu(x) - F.gelu(x).detach(),
    ],
)
def test_a_wrong_backward_is_named(wrong, dtype):
    model, ids = gpt()
    target = copy.deepcopy(model).to(dtype)
    target.blocks[1].act = Apply(wrong)
    assert_passes(compare_models(target, model, ids))
    for loss_fn in (None, lambda logits: F.cross_entropy(logits.transpose(1, 2), ids)):
        result = compare_models(target, model, ids, backward=True, loss_fn=loss_fn)
        assert blamed(result) == "blocks.1.act"


@pytest.mark.slow
def test_a_tolerance_overrides_the_verdict():
    model, x = mlp()
    target = copy.deepcopy(model).bfloat16()
    assert not compare_models(target, model, x, tolerance=(1, 1))
    target[2] = nn.SiLU()
    assert_passes(compare_models(target, model, x, tolerance="0.9,0.5"))


@pytest.mark.slow
@pytest.mark.parametrize("fail", [False, True])
def test_everything_is_left_as_found(fail):
    def state(model):
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model]
        return [t.tolist() for t in tensors], list(map(id, model.parameters())), modules

    model, x = resnet()
    target = copy.deepcopy(model).double()
    model(x).sum().backward()
    target(x.double()).sum().backward()
    target.append(Apply(lambda _, x: x + random.random() / (not fail)))
    before = state(model), state(target), torch.get_rng_state().tolist(), random.getstate()
    if fail:
        with pytest.raises(ZeroDivisionError):
            compare_models(target, model, x, backward=True)
    else:
        assert blamed(compare_models(target, model, x, backward=True)) == "6"
    after = state(model), state(target), torch.get_rng_state().tolist(), random.getstate()
    assert before == after


@pytest.mark.slow
def test_an_open_recorder_sees_nothing(tmp_path):
    def record(path, compare):
        torch.manual_seed(0)
        model, x = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with layerscope.watch(model, optimizer, path=path):
            for _ in range(3):
                loss = model(x).square().mean()
                if compare:
                    compare_models(copy.deepcopy(model).bfloat16(), model, x, backward=True)
                loss.backward()
                optimizer.step()
        return layerscope.open_run(path).stats()[["step", "kind", "name", "call", "norm"]]

    assert record(tmp_path / "a", True).equals(record(tmp_path / "b", False))


@pytest.mark.slow
def test_bad_arguments_are_explained():
    model, x = mlp()
    with pytest.raises(LayerscopeError, match="use compare"):
        compare_models({}, model, x)
    with pytest.raises(LayerscopeError, match="backward=True"):
        compare_models(model, model, x, loss_fn=torch.sum)
    with pytest.raises(LayerscopeError, match="one value"):
        compare_models(model, model, x, backward=True, loss_fn=torch.abs)
    with pytest.raises(LayerscopeError, match="no values"):
        compare_models(nn.LazyLinear(4), model, x)


def packed():
    sequences = nn.utils.rnn.pack_sequence([torch.randn(6, 8), torch.randn(3, 8)])
    return Apply(lambda m, x: m.rnn(x), rnn=nn.GRU(8, 8)), sequences


def routed():
    def forward(self, x):
        choice = self.gate(x).argmax(-1)
        return self.table(choice) + self.norm(x)

    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    layers = {"gate": nn.Linear(8, 4), "table": nn.Embedding(4, 8, max_norm=1), "norm": normed}
    return Apply(forward, **layers), torch.randn(500, 8)


def offset_logits():
    head = nn.Linear(16, 50)
    head.bias.data -= 200
    return Apply(lambda m, x: m.head(x).log_softmax(-1).mean(), head=head), torch.randn(8, 16)


def checkpointed():
    model, x = mlp()
    return Apply(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=model), x


def sparse_table():
    return nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 8)), torch.randint(9, (4, 5))


@pytest.mark.slow
@pytest.mark.parametrize("build", [packed, routed, offset_logits, checkpointed, sparse_table])
def test_unusual_healthy_models_pass(build):
    model, inputs = build()
    assert_passes(compare_models(copy.deepcopy(model).bfloat16(), model, inputs, backward=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_one_layer():
    model, x = mlp()
    target = torch.jit.script(copy.deepcopy(model))
    assert_passes(compare_models(target, model, x, backward=True))
    model[3].bias.data.zero_()
    assert not compare_models(target, model, x)


@pytest.mark.slow
@pytest.mark.parametrize("narrow_reference", [False, True])
def test_a_long_bf16_sum_of_gradients_is_no_fault(narrow_reference):
    model = nn.Sequential(nn.Embedding(4, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    narrow, ids = copy.deepcopy(model).bfloat16(), torch.randint(4, (64, 512))
    models = (model, narrow) if narrow_reference else (narrow, model)
    options = {"backward": True, "loss_fn": lambda y: (y - 1).square().mean()}
    assert_passes(compare_models(*models, ids.numpy(), **options))

    def norm(m, x):
        bias = 2 * m.bias - m.bias.detach()
        return F.layer_norm(x, (8,), m.weight, bias)

    wrong = Apply(norm)
    wrong.weight, wrong.bias = models[0][1].weight, models[0][1].bias
    models[0][1] = wrong
    if not narrow_reference:
        assert compare_models(*models, ids, **options).first_divergence.name == "1.bias (grad)"


@pytest.mark.slow
def test_rounded_rotary_frequencies_are_named_once_positions_are_long():
    model, inputs = llama()
    target = copy.deepcopy(model).bfloat16()
    far = inputs | {"position_ids": torch.arange(1000, 1012)[None]}
    near = compare_models(target, model, inputs)
    assert near.passed and "model.rotary_emb.inv_freq" in near.notes[0]
    assert "Largest error: " in repr(near)
    result = compare_models(target, model, far)
    assert blamed(result) == "model.rotary_emb"
    assert all(note.startswith("masked out") for note in result.notes)
    assert "casting the buffers 'model.rotary_emb.inv_freq'" in result.first_divergence.reason
    target.model.rotary_emb = copy.deepcopy(model.model.rotary_emb)
    result = compare_models(target, model, far)
    assert result.passed and all("the padding" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "plant", "words"),
    [
        ("1", ports.assign("eps", 0.05), "its eps is 0.05, and the reference's 1e-05"),
        ("3", ports.transpose, "its weight needs transposing"),
        ("3", ports.assign("bias", None), "only the reference has a bias"),
        ("3", lambda m, _: m[3].weight.data[0].add_(1), "not the reference's, at 32 of 1,024"),
    ],
)
def test_a_failure_says_what_the_layer_holds_differently(path, plant, words):
    model, x = mlp()
    target = copy.deepcopy(model)
    plant(target, path)
    result = compare_models(target.bfloat16(), model, x)
    assert str(result.first_divergence).startswith(f"in {path!r}")
    assert words in result.first_divergence.reason and not result.notes


@pytest.mark.slow
def test_a_difference_that_the_inputs_do_not_bring_out_is_noted():
    model = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16))
    target = copy.deepcopy(model).bfloat16()
    target[0].weight.data[8] = torch.nan
    target[1].eps = 1e-6
    result = compare_models(target, model, torch.arange(8))
    assert_passes(result)
    assert "16 of 144 values" in result.notes[0] and "eps is 1e-06" in result.notes[1]


@pytest.mark.slow
def test_a_tensor_that_is_returned_or_passed_twice_has_one_gradient():
    def forward(self, x):
        y = self.mix(h := self.first(x), h)
        return y, y

    model = Apply(forward, first=nn.Linear(8, 8), mix=nn.Bilinear(8, 8, 8))
    target = copy.deepcopy(model).bfloat16()
    assert_passes(compare_models(target, model, torch.randn(5, 8), backward=True))


@pytest.mark.slow
def test_an_encoder_with_a_fast_path_is_compared_inside_when_gradients_are():
    model, x = encoder()
    inputs = {"src": x, "src_key_padding_mask": (torch.arange(8) > 4).expand(2, 8)}
    result = compare_models(copy.deepcopy(model.eval()).bfloat16(), model, inputs, backward=True)
    assert_passes(result)
    assert "layers.0.linear1" in set(result.table.name)


@pytest.mark.slow
def test_an_unpaired_block_is_named_as_a_whole():
    a, x = nn.Linear(8, 8), torch.randn(5, 8)
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    target = Apply(lambda m, x: m.a(m.block(x)), a=a, block=block)
    assert blamed(compare_models(target, Apply(lambda m, x: m.a(x), a=a), x)) == "block"


@pytest.mark.slow
def test_complex_values_are_compared():
    model, x = (
        Apply(lambda m, x: m.fft(x).abs(), fft=Apply(lambda _, x: torch.fft.fft(x))),
        mlp()[1],
    )
    target = copy.deepcopy(model)
    assert_passes(compare_models(target, model, x, backward=True))
    target.fft.function = lambda _, x: torch.fft.fft(x).conj()
    assert blamed(compare_models(target, model, x)) == "fft"
