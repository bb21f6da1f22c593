"""The steps that a budget does not record in full: their gradient norms, and their NaNs."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import layerscope
from layerscope._errors import NonFiniteError
from layerscope._query.source import RunSource
from layerscope._record import budget
from layerscope._record.torch.light import checks
from layerscope._store.filesystem.folder import open_folder
from layerscope._store.reader import RunReader
from layerscope._views import overview

FIRST, BAD = 5, 8


@pytest.fixture(autouse=True)
def _few_first_steps(monkeypatch):
    monkeypatch.setattr(budget, "FIRST_STEPS", FIRST)
    # A device's times come late, so the stride is fixed here.
    monkeypatch.setattr(budget.CostMeter, "add", lambda self, _: setattr(self, "stride", 4096))


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    return request.param


class Trap(nn.Module):
    """Passes its input on, until `spring` makes it spoil the forward or the backward pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("under_root", torch.ones(()))

    def spring(self, phase):
        self.under_root.fill_(-1 if phase == "forward" else 0)

    def forward(self, x):
        return x + (0 * x + self.under_root).sqrt() - 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.trap = nn.LayerNorm(8), nn.Linear(8, 24), Trap()
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))

    def forward(self, x):
        x = x + self.trap(F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1)))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, blocks=6, call=lambda block, x: block(x)):
        super().__init__()
        self.embed, self.blocks = nn.Linear(8, 8), nn.ModuleList(Block() for _ in range(blocks))
        self.head, self.call = nn.Linear(8, 128), call

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def small():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), Trap(), nn.Linear(8, 2))


def train(model, path, spoil=None, steps=BAD + 3, call=None, scaler=None, fused=None, **options):
    """Train with clipping, and return each step's gradient norms. `spoil` is called at step BAD."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
    scaler, norms = scaler or torch.amp.GradScaler("cpu", enabled=False), {}
    loss_trap, logs = Trap(), options.pop("logs", True)
    options = {"budget": 0.05, "quiet": True} | options
    watching = layerscope.watch(model, optimizer, path=path, **options) if path else nullcontext()
    with watching as recorder:
        for step in range(steps):
            x = torch.randn(4, 3, 8)
            if spoil and step == BAD:
                spoil(x, loss_trap)
            optimizer.zero_grad()
            loss = loss_trap((call or model)(x)).square().mean()
            scaler.scale(loss).backward()
            if not fused:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 100)
            for name, weight in model.named_parameters():
                scale = scaler.get_scale() if fused else 1
                if weight.grad is not None:
                    norms[step, name] = weight.grad.double().norm().item() / scale
            scaler.step(optimizer)
            scaler.update()
            if path and logs:
                recorder.log(loss=loss)
    if path:
        assert not layerscope.open_run(path).meta["gaps"]
    return norms


def first_finding(path):
    assert not layerscope.open_run(path).steps().set_index("step")["recorded"][BAD]
    found = layerscope.diagnose(path)[0]
    assert (found.kind, found.step) == ("non_finite", BAD)
    return found


def assert_origin(path, phase, layer):
    found = first_finding(path)
    assert (found.evidence["phase"], found.layer) == (phase, layer), found


def stored_norms(path):
    rows = layerscope.open_run(path).signals("grad_norm")
    return {(row.step, row.layer): row.value for row in rows.itertuples()}


def full_steps(path):
    return layerscope.open_run(path).steps().query("recorded")["step"].tolist()


@pytest.mark.parametrize("fused", [None, True])
def test_each_step_has_the_unscaled_norms(path, place, fused):
    model = small()
    model[0].bias.requires_grad_(False)
    model[3].bias.register_hook(torch.zeros_like)
    expected = train(model, path, scaler=torch.amp.GradScaler("cpu", 1024.0), fused=fused)
    stored = {key: value for key, value in stored_norms(path).items() if key[0] >= FIRST}
    assert stored == pytest.approx({k: v for k, v in expected.items() if k[0] >= FIRST}, rel=1e-5)
    assert stored[BAD, "3.bias"] == 0
    assert (BAD, "0.bias") not in stored
    assert full_steps(path) == list(range(FIRST))


def test_the_training_is_unchanged(path, place):
    def run(path):
        torch.manual_seed(0)
        return train(Transformer(), path), torch.rand(()).item()

    assert run(path) == run(None)


def test_every_keeps_its_meaning(tmp_path):
    train(small(), tmp_path / "both", steps=25, every=3)
    assert full_steps(tmp_path / "both") == [0, 3, 6, 9, 12]
    assert {step for step, _ in stored_norms(tmp_path / "both")} == set(range(3, 25, 3))
    train(small(), tmp_path / "alone", every=3, budget=None)
    assert not stored_norms(tmp_path / "alone")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("logs", [True, False])
def test_a_nan_in_a_layer(path, place, phase, logs):
    model = small()
    train(model, path, lambda *_: model[2].spring(phase), logs=logs)
    assert_origin(path, phase, "2")
    assert math.isnan(stored_norms(path)[BAD, "0.weight"])
    incident = layerscope.open_run(path).incident
    assert incident.step == BAD


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_in_the_loss(path, place, phase):
    train(small(), path, lambda _, trap: trap.spring(phase))
    assert_origin(path, "loss", "")


def test_a_nan_in_the_batch(path, place):
    train(small(), path, lambda x, _: x[0, 0].fill_(math.nan))
    assert_origin(path, "input", "")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("blocks", "layer"), [(2, "blocks.1.trap"), (6, "blocks.1")])
def test_a_large_model_has_its_block_named(path, place, phase, blocks, layer, monkeypatch):
    monkeypatch.setattr(checks, "_LARGE_GRADIENT_BYTES", 100)
    model = Transformer(blocks)
    train(model, path, lambda *_: model.blocks[1].trap.spring(phase))
    assert_origin(path, phase, layer)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_between_blocks(path, phase):
    trap = Trap()
    model = Transformer(call=lambda block, x: block(trap(x)))
    train(model, path, lambda *_: trap.spring(phase))
    assert_origin(path, phase, "")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_nan_in_the_backward_pass_of_a_checkpoint(path, reentrant):
    model = Transformer(call=lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    train(model, path, lambda *_: model.blocks[3].trap.spring("backward"))
    assert_origin(path, "backward", "blocks.3")


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("layer", ["2", "blocks.1"])
def test_a_compiled_model_is_checked_without_compiling_again(path, phase, layer):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    model, backend = (
        small() if layer == "2" else Transformer(),
        CompileCounterWithBackend("aot_eager"),
    )
    trap = model[2] if layer == "2" else model.blocks[1].trap
    call = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
    train(model, path, lambda *_: trap.spring(phase), call=call)
    assert_origin(path, phase, layer)
    assert backend.frame_count == 1


def test_a_finding_says_when_an_output_was_read_in_part(path, monkeypatch):
    monkeypatch.setattr(checks, "_LARGE_BYTES", 100)
    model = Transformer()
    train(model, path, lambda *_: model.head.bias.data[-1].fill_(math.nan))
    assert "Only part of the large output of 'head'" in first_finding(path).message


def test_an_overflow_that_a_scaler_skips_is_no_fault(path, place):
    model, steps = small(), iter(range(100))
    model[3].bias.register_hook(lambda g: g * math.inf if next(steps) == BAD else g)
    train(model, path, scaler=torch.amp.GradScaler("cpu"))
    assert "non_finite" not in [finding.kind for finding in layerscope.diagnose(path)]
    assert full_steps(path) == list(range(FIRST))
    assert layerscope.open_run(path).incident is None


def test_missing_values_that_the_model_fills_in_are_not_blamed(path, place):
    class Filling(nn.Sequential):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    def call(x):
        x[0, 0, 0] = math.nan
        return model(x)

    model = Filling(*small())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget.Suspicion, "notice", lambda _: None)  # So that step BAD is light.
        train(model, path, lambda *_: model[2].spring("forward"), call=call)
    assert_origin(path, "forward", "2")


def test_show_has_the_first_nan_of_a_light_step(path):
    model = small()
    train(model, path, lambda *_: model[2].spring("forward"))
    shown = overview.gather(RunSource(RunReader(open_folder(str(path)))), dict).first_non_finite
    assert (shown.step, shown.kind, shown.name) == (BAD, "activation", "2")


def test_a_loop_with_no_optimizer(path, place):
    model = small()
    with layerscope.watch(model, path=path, budget=0.05, quiet=True):
        for step in range(BAD + 2):
            if step == BAD:
                model[2].spring("backward")
            model(torch.randn(4, 8)).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.01 * weight.grad
            model.zero_grad()
    assert_origin(path, "backward", "2")


def test_the_steps_after_a_live_finding_are_full(path):
    model = small()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with layerscope.watch(model, optimizer, path=path, budget=0.05) as recorder:
        for step in range(30):
            model(torch.randn(4, 8)).square().mean().backward()  # The gradients are never cleared.
            optimizer.step()
            if step == 15:
                recorder.flush()
                recorder._session._live._check()
    assert len(full_steps(path)) == FIRST + 8


def test_raising_names_the_layer(path):
    model = small()
    with pytest.raises(NonFiniteError, match="in the activation '2'"):
        train(model, path, lambda *_: model[2].spring("forward"), on_non_finite="raise")
    assert_origin(path, "forward", "2")


def test_the_steps_after_a_nan_are_full_up_to_a_bound(path):
    model = small()
    train(model, path, lambda *_: model[2].spring("forward"), steps=60)
    assert full_steps(path) == [*range(FIRST), *range(BAD + 1, BAD + 17)]


@pytest.mark.parametrize("logs", [True, False])
def test_the_steps_after_a_spike_are_full(path, logs):
    model, steps = small(), iter(range(100))
    train(
        model, path, steps=45, call=lambda x: model(x * (30 if next(steps) == 40 else 1)), logs=logs
    )
    assert full_steps(path)[FIRST:] == [41, 42, 43, 44]


@pytest.mark.slow
def test_a_surge_between_full_steps_is_dated_and_shown(path):
    torch.manual_seed(0)
    model, steps = small(), iter(range(100))

    def call(x):
        return model(x) * 1.5 ** max(next(steps) - 40, 0)

    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with layerscope.watch(model, optimizer, path=path, budget=0.05, quiet=True) as recorder:
        for _ in range(56):
            optimizer.zero_grad()
            (loss := call(torch.randn(64, 8)).square().mean()).backward()
            optimizer.step()
            recorder.log(loss=loss)
    found = next(f for f in layerscope.diagnose(path) if f.kind == "exploding_gradient")
    assert 41 <= found.step <= 42
    assert layerscope.open_run(path).plot.signal("grad_norm") is not None
