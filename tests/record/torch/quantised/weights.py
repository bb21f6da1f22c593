"""Quantised weights and optimizer state are recorded by their real values.

The oracle for a weight is its own layer, which is given each unit vector.
"""

import weakref
from functools import partial

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
import torchao.optim
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

import layerscope
from layerscope._frameworks.torch.quantised import Quantised
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.torch.wiring.tracer import Tracer

IN, OUT = 128, 192
# The libraries compile some of their operations, which would take most of the time.
torch.compiler.set_stance("force_eager")


def four_bit(kind="nf4", storage=torch.uint8, double=True):
    options = {"quant_type": kind, "quant_storage": storage, "compress_statistics": double}
    return bnb.nn.Linear4bit(IN, OUT, False, torch.float32, **options).to("cpu")


def eight_bit():
    return bnb.nn.Linear8bitLt(IN, OUT, False, has_fp16_weights=False).to("cpu")


def parametrised():
    replace_parameter_4bit(layer := nn.Linear(IN, OUT, False), "weight")
    return layer


def by_torchao(config):
    ao.quantize_(layer := nn.Linear(IN, OUT, False), config)
    return layer


class Converted(nn.Linear):
    def __init__(self, convert, apply=nn.functional.linear):
        super().__init__(IN, OUT, False)
        self.weight, self.call = nn.Parameter(convert(self.weight.detach()), False), apply

    def forward(self, x):
        return self.call(x, self.weight)


class Halves(nn.Parameter):
    """A subclass of no known library, whose bytes each hold two values."""

    def __new__(cls, data, requires_grad=False):
        return torch.Tensor._make_subclass(cls, data, False)

    def dequantize(self):
        return torch.cat([self.data >> 4, self.data & 15], 1) / 100 - 0.075


class OfHalves(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = Halves(torch.randint(256, (OUT, IN // 2), dtype=torch.uint8))

    def forward(self, x):
        return x @ torch.cat([self.weight.data >> 4, self.weight.data & 15], 1).sub(7.5).T / 100


LAYERS = {
    "nf4": four_bit,
    "fp4, single": partial(four_bit, "fp4", double=False),
    "in bfloat16": partial(four_bit, storage=torch.bfloat16),
    "in float16": partial(four_bit, "fp4", torch.float16),
    "in float32": partial(four_bit, storage=torch.float32, double=False),
    "8-bit": eight_bit,
    "parametrised": parametrised,
    "ao int8": lambda: by_torchao(ao.Int8WeightOnlyConfig()),
    "ao int4": lambda: by_torchao(ao.IntxWeightOnlyConfig(torch.int4)),
    "ao packed int4": lambda: Converted(lambda w: Int4OpaqueTensor.from_hp(w, [1, 32])),
    "ao float8": lambda: by_torchao(ao.Float8WeightOnlyConfig()),
    "ao nf4": lambda: Converted(lambda w: to_nf4(w, 64, 16), linear_nf4),
    "unknown": OfHalves,
}


class Adapted(nn.Module):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.base = make().requires_grad_(False)
        self.down, self.up = nn.Linear(IN, 4, False), nn.Linear(4, OUT, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def matrix_of(layer):
    with torch.no_grad():
        return layer(torch.eye(IN)).T.float().numpy()


def train(model, optimizer, steps, rec=None, spoil=1.0):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(16, IN) * spoil).square().mean()
        loss.backward()
        optimizer.step()
        if rec:
            rec.log(loss=loss)


def watch(model, path, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    return optimizer, layerscope.watch(model, optimizer, path=path, quiet=True, **options)


def assert_rows(rows, values):
    assert len(rows)
    assert (rows["count"] == values.size).all()
    assert rows["nans"].sum() == 0
    for column, expected in {"norm": np.linalg.norm(values), "max": values.max()}.items():
        np.testing.assert_allclose(rows[column], expected, rtol=1e-2)


@pytest.fixture(params=["host", "device"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", str(int(request.param == "device")))
    return tmp_path / "run"


@pytest.fixture
def decoded(monkeypatch):
    """For each decoding, how many earlier results were still alive."""
    values, results, alive = Quantised.values, [], []

    def counting(self):
        alive.append(sum(result() is not None for result in results))
        results.append(weakref.ref((result := values(self)).untyped_storage()))
        return result

    monkeypatch.setattr(Quantised, "values", counting)
    return alive


@pytest.mark.parametrize("name", LAYERS)
def test_a_weight_is_described_by_its_real_values(name, path):
    bare = Adapted(LAYERS[name])
    train(bare, torch.optim.AdamW(bare.parameters()), 6)
    model = Adapted(LAYERS[name])
    optimizer, rec = watch(model, path, snapshot_every=4, on_non_finite="raise")
    with rec:
        train(model, optimizer, 6, rec)
    run, expected = layerscope.open_run(path), matrix_of(model.base)
    weight = "base." + next(model.base.named_parameters())[0]

    assert torch.equal(model.up.weight, bare.up.weight)
    assert not run.meta["gaps"]
    assert list(run.stats("weight", weight)["step"]) == list(range(6))
    assert_rows(run.stats("weight", weight), expected)
    first, last = (run.histogram(weight, kind="weight", step=step)[1] for step in (0, 3))
    assert np.array_equal(first, last)
    np.testing.assert_allclose(run.tensor(weight, step=4), expected, atol=1e-3)
    assert list(run.tensors.set_index("name").loc[weight, "shape"]) == [OUT, IN]
    assert run.layers.set_index("layer").loc["base", "parameters"] == IN * OUT
    assert [f for f in layerscope.diagnose(run) if f.severity != "info"] == []


def test_a_frozen_weight_is_decoded_only_at_first_and_one_at_a_time(path, decoded):
    model = Adapted(lambda: nn.Sequential(four_bit(), nn.Linear(OUT, IN), eight_bit()))
    optimizer, rec = watch(model, path, snapshot_every=None)
    with rec:
        train(model, optimizer, 1, rec)
        at_first = len(decoded)
        train(model, optimizer, 40, rec)
    # Each for its row, for the trace of the wiring, and for the check before the first update.
    assert len(decoded) == at_first <= 6
    assert not any(decoded)


def load(model, other):
    model.base.load_state_dict(other.state_dict())


def requantise(model, other):
    weight = model.base.weight
    weight.data, weight.quant_state = other.weight.data, other.weight.quant_state


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("nf4", lambda model, other: setattr(model.base, "weight", other.weight)),
        ("nf4", requantise),
        ("nf4", lambda model, other: model.base.weight.data.zero_()),
        ("fp4, single", lambda model, other: model.base.weight.quant_state.absmax.mul_(2)),
        ("ao int8", load),
    ],
)
def test_a_changed_weight_is_read_again(name, change, path):
    model, other = Adapted(LAYERS[name]), LAYERS[name]().requires_grad_(False)
    before = matrix_of(model.base)
    optimizer, rec = watch(model, path, snapshot_every=None)
    with rec:
        train(model, optimizer, 3, rec)
        change(model, other)
        train(model, optimizer, 3, rec)
    rows = layerscope.open_run(path).stats("weight", "base.weight")
    means = [before.mean()] * 3 + [matrix_of(model.base).mean()] * 3
    assert means[0] != pytest.approx(means[-1], abs=1e-5)
    np.testing.assert_allclose(rows["mean"], means, atol=1e-6)


@pytest.mark.parametrize("double", [False, True])
def test_a_weight_that_evaluation_has_rearranged(double, tmp_path):
    model = Adapted(partial(four_bit, double=double))
    expected, weight = matrix_of(model.base), model.base.weight
    weight.data, state = bnb.functional._convert_weight_packed_for_cpu(
        weight.data, weight.quant_state
    )
    scales = state.absmax.clone()
    with watch(model, tmp_path / "run")[1] as rec:
        rec.snapshot()
    run = layerscope.open_run(rec.path)
    np.testing.assert_allclose(run.tensor("base.weight", step=0).astype(float), expected, atol=1e-3)
    assert state.packing_format_for_cpu
    assert torch.equal(state.absmax, scales)


def test_what_cannot_be_decoded_is_absent_or_plainly_integer(path):
    model = Adapted(partial(nn.Linear, IN, OUT))
    model.shard = four_bit(storage=torch.bfloat16)
    model.scaled, model.packed = nn.Module(), nn.Module()
    model.shard.weight.data = model.shard.weight.data[:100]
    model.scaled.weight = nn.Parameter(torch.ones(4, 4).to(torch.float8_e4m3fn), False)
    model.scaled.weight_scale_inv = torch.ones(1)
    model.packed.register_buffer("qweight", torch.randint(2**31, (16, OUT), dtype=torch.int32))
    optimizer, rec = watch(model, path)
    with rec:
        train(model, optimizer, 3, rec)
    run = layerscope.open_run(path)
    reasons = {each["what"]: each["reason"] for each in run.meta["unobserved"]}
    assert "only a part" in reasons["weight 'shard.weight'"]
    assert "scale" in reasons["weight 'scaled.weight'"]
    assert {"shard.weight", "scaled.weight"}.isdisjoint(run.stats("weight")["name"])
    assert run.tensors.set_index("name").loc["packed.qweight", "dtype"] == "int32"
    assert not run.meta["gaps"]


@pytest.mark.parametrize("name", ["in bfloat16", "8-bit", "ao int8", "ao nf4"])
def test_an_incident_does_not_blame_the_codes(name, tmp_path):
    model = Adapted(LAYERS[name])
    optimizer, rec = watch(model, tmp_path / "run")
    with rec:
        train(model, optimizer, 3, rec)
        model.up.forward = lambda x: nn.Linear.forward(model.up, x).log()
        train(model, optimizer, 1, rec)
    result = layerscope.open_run(rec.path).incident.replay(model)
    assert (result.layer, result.operation) == ("up", "log")


def test_codes_that_nothing_explains_are_integers_and_raise_no_alarm(tmp_path):
    model = Adapted(OfHalves)
    model.base.weight = nn.Parameter(model.base.weight.data, False)
    optimizer, rec = watch(model, tmp_path / "run")
    with rec:
        train(model, optimizer, 30, rec)
    run = layerscope.open_run(rec.path)
    assert run.tensors.set_index("name").loc["base.weight", "dtype"] == "uint8"
    assert [f for f in layerscope.diagnose(run) if f.severity != "info"] == []


@pytest.mark.parametrize("name", ["in bfloat16", "ao int8"])
def test_the_wiring_samples_real_values_and_no_view_of_the_codes(name):
    layer = LAYERS[name]()
    tracer = Tracer(Structure({"": layer}), lambda tensor: tensor)
    tracer.add(torch.detach, (layer.weight,), {}, layer.weight.detach())
    assert tracer.operations[0]["shape"] == [OUT, IN]
    assert list(tracer.samples) == [0]
    np.testing.assert_allclose(tracer.samples[0], matrix_of(layer), atol=1e-3)


def test_a_nan_in_the_scales_is_found(tmp_path):
    model = Adapted(partial(four_bit, double=False))
    model.base.weight.quant_state.absmax[3] = torch.nan
    optimizer, rec = watch(model, tmp_path / "run")
    with rec:
        train(model, optimizer, 2, rec)
    assert list(layerscope.open_run(rec.path).stats("weight", "base.weight")["nans"]) == [64, 64]


def test_a_quantised_weight_that_trains(path):
    torch.manual_seed(0)
    model = by_torchao(int8_weight_only_quantized_training())
    optimizer, rec = watch(model, path, torchao.optim._AdamW(model.parameters()), snapshot_every=2)
    seen = []
    with rec:
        for _ in range(4):
            seen.append(model.weight.dequantize().detach().numpy().copy())
            train(model, optimizer, 1, rec)
    run = layerscope.open_run(path)
    changes = np.linalg.norm(np.diff(seen, axis=0), axis=(1, 2))
    np.testing.assert_allclose(run.stats("weight")["norm"], np.linalg.norm(seen, axis=(1, 2)), 1e-4)
    np.testing.assert_allclose(run.stats("update")["norm"][:3], changes, rtol=0.05)


@pytest.mark.parametrize(
    ("make", "key", "is_exact"),
    [
        (bnb.optim.AdamW32bit, "state2", True),
        (bnb.optim.PagedAdamW8bit, "state2", False),
        (bnb.optim.AdEMAMix8bit, "state2", None),
        (torchao.optim.AdamW8bit, "exp_avg_sq", False),
    ],
)
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_optimizer_state(make, key, is_exact, path):
    torch.manual_seed(0)
    model = nn.Linear(IN, OUT, False)
    optimizer, rec = watch(model, path, make(model.parameters()), kinds=["optimizer_state", "grad"])
    with rec:
        train(model, optimizer, 1, rec)
        squares = 0.001 * model.weight.grad.square().numpy()
        train(model, optimizer, 1, rec)
    run = layerscope.open_run(path)
    rows = run.stats("optimizer_state")
    assert_rows(rows[rows["name"] == f"weight[{key}]"], squares)
    assert rows[~rows["name"].str.endswith("[step]")]["max"].max() < 1
    assert not run.meta["gaps"]
    if is_exact:
        assert run.signals("adam_rms")["value"].iloc[0] == pytest.approx(1, abs=0.01)
    elif is_exact is False:
        assert run.signals("adam_rms").empty
        assert any("adam_rms" in each["what"] for each in run.meta["unobserved"])


def test_paged_state_is_left_on_its_device(tmp_path):
    model = nn.Linear(IN, OUT, False)
    train(model, optimizer := bnb.optim.AdamW32bit(model.parameters()), 1)
    # Only a GPU has paged memory. This is the mark that `get_paged` puts on it.
    optimizer.state[model.weight]["state2"].is_paged = True
    with watch(model, tmp_path / "run", optimizer, kinds=["optimizer_state"])[1] as rec:
        train(model, optimizer, 2, rec)
    run = layerscope.open_run(rec.path)
    assert set(run.stats("optimizer_state")["name"]) == {"weight[state1]"}
    assert sum("paged" in each["reason"] for each in run.meta["unobserved"]) == 2
