import time

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.functional import mse_loss

import layerscope
from layerscope.callbacks import LightningCallback
from tests.support.loops import assert_norms, batch, mlp, norm, scalar, steps_of

pytestmark = pytest.mark.filterwarnings("ignore", "error::layerscope.LayerscopeWarning")

RATE = 0.5


class Regression:
    """Has no ``forward``. Under SGD, a weight's change gives away the gradient that was used."""

    fail_at = nothing_at = None

    def __init__(self):
        super().__init__()
        self.net, self.losses, self.weights = mlp(), {}, {}

    def training_step(self, data, index):
        step = self.global_step
        self.weights[step] = self.net[0].weight.detach().clone()
        if step == self.fail_at:
            raise ZeroDivisionError
        loss = mse_loss(self.net(data[0]), data[1])
        self.losses.setdefault(step, []).append(loss.item())
        self.log("count", float(step))
        return None if step == self.nothing_at else loss

    def validation_step(self, data, index):
        self.net(data[0])
        self.log("validated", 1.0)

    def on_train_epoch_end(self):
        self.log("finished", float(self.current_epoch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)

    def gradients(self):
        after = [*list(self.weights.values())[1:], self.net[0].weight]
        pairs = zip(self.weights.items(), after, strict=True)
        return {step: norm(new - old) / RATE for (step, old), new in pairs}


class Module(Regression, lightning.LightningModule):
    pass


class OldModule(Regression, pytorch_lightning.LightningModule):
    pass


def fit(module, *callbacks, package=lightning, checkpoint=None, **settings):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = dict.fromkeys(quiet, False) | {"max_epochs": 2, "accelerator": "cpu"} | settings
    trainer = package.Trainer(callbacks=list(callbacks), **settings)
    data = torch.utils.data.DataLoader([batch(step) for step in range(4)], batch_size=None)
    trainer.fit(module, data, data, ckpt_path=checkpoint)
    return trainer


def check(module, run):
    assert_norms(run, "grad", "net.0.weight", module.gradients())
    means = {step: sum(losses) / 2 for step, losses in module.losses.items()}
    assert scalar(run, "loss") == pytest.approx(means, rel=1e-3)
    assert steps_of(run, "activation", "net.0") == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("way", ["lightning", "pytorch_lightning", "amp"])
def test_accumulation_clipping_and_validation(path, way):
    old = way == "pytorch_lightning"
    module = OldModule() if old else Module()
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    fit(
        module,
        LightningCallback(path=path, quiet=True),
        package=pytorch_lightning if old else lightning,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        plugins=[MixedPrecision("16-mixed", "cpu", scaler)] if way == "amp" else None,
    )
    run = layerscope.open_run(path)
    check(module, run)
    assert scalar(run, "count") == {step: step for step in range(4)}
    assert scalar(run, "validated") == {1: 1, 3: 1}
    rows = run.stats("input", "net[0]", phase="validation").query("call == 0")
    assert rows.step.tolist() == [1, 3]
    assert rows.norm.tolist() == pytest.approx([norm(batch(0)[0])] * 2, rel=1e-3)
    assert scalar(run, "finished") == {1: 0, 3: 1}


def test_track(path):
    module = Module()
    layerscope.track(path=path, quiet=True)(fit)(module, accumulate_grad_batches=2)
    check(module, layerscope.open_run(path))


def test_a_step_that_never_reaches_the_optimizer_counts(path):
    module = Module()
    module.nothing_at = 1
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    fit(module, LightningCallback(path=path, quiet=True), plugins=[plugin], max_epochs=1)
    assert steps_of(layerscope.open_run(path), "grad", "net.0.weight") == [0, 2, 3]


@pytest.mark.parametrize("every", [1, 2, 4])
def test_manual_optimization_counts_each_optimizer(path, every):
    expected = {"0": {}, "2": {}}

    class Manual(Module):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters(), RATE) for index in (0, 2)]

        def training_step(self, data, index):
            self.zero_grad()
            self.manual_backward(mse_loss(self.net(data[0]), data[1]))
            for layer, optimizer in zip(expected, self.optimizers(), strict=True):
                expected[layer][self.global_step] = norm(self.net[int(layer)].weight.grad)
                optimizer.step()

    module = Manual()
    module.automatic_optimization = False
    fit(module, LightningCallback(path=path, quiet=True, every=every), max_epochs=1)
    run = layerscope.open_run(path)
    assert list(expected["2"]) == [1, 3, 5, 7]
    recorded = set(run.steps().query("recorded")["step"])
    assert set(range(0, 8, every)) <= recorded
    for layer, every_norm in expected.items():
        norms = {step: value for step, value in every_norm.items() if step in recorded}
        assert norms, "the stride must not starve an optimizer"
        assert_norms(run, "grad", f"net.{layer}.weight", norms)
        assert_norms(run, "update", f"net.{layer}.weight", {k: v * RATE for k, v in norms.items()})


@pytest.mark.slow
def test_failing_and_resuming(tmp_path, path):
    first, second = Module(), Module()
    first.fail_at = 6
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "saved")
    with pytest.raises(ZeroDivisionError):
        fit(first, LightningCallback(path=path, quiet=True), saver, enable_checkpointing=True)
    assert layerscope.open_run(path).meta["status"] == "failed"
    assert b"layerscope" not in (tmp_path / "saved.ckpt").read_bytes()
    fit(second, LightningCallback(path=path, quiet=True), checkpoint=tmp_path / "saved.ckpt")
    assert list(second.weights) == [4, 5, 6, 7]
    second.weights = first.weights | second.weights
    assert_norms(layerscope.open_run(path), "grad", "net.0.weight", second.gradients())


def test_phases_are_told_apart_within_the_trainers_closure(path):
    class Slow(Module):
        def on_before_batch_transfer(self, data, _):
            time.sleep(0.04)
            return data

        def training_step(self, data, index):
            loss = super().training_step(data, index)
            time.sleep(0.02)
            return loss

    fit(Slow(), LightningCallback(path=path), accumulate_grad_batches=2)
    steps = layerscope.open_run(path).steps()
    assert (steps["data_seconds"] >= 0.075).all()
    assert (steps["forward_seconds"] >= 0.035).all()
    assert (steps["validation_seconds"] >= 0.15).tolist() == [False, False, True, False]


def test_an_optimizer_that_takes_no_hooks_does_not_stop_the_training(path):
    class Plain:
        def __init__(self, parameters):
            self.param_groups, self.defaults, self.state = [{"params": list(parameters)}], {}, {}
            self.state_dict, self.load_state_dict, self.zero_grad = dict, print, module.zero_grad

        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= RATE * parameter.grad

    module = Module()
    module.configure_optimizers = lambda: Plain(module.parameters())
    with pytest.warns(layerscope.LayerscopeWarning, match="Plain takes none"):
        fit(module, LightningCallback(path=path, quiet=True), accumulate_grad_batches=2)
    run = layerscope.open_run(path)
    assert run.steps()[["step", "skipped"]].values.tolist() == [[n, False] for n in range(4)]
    assert steps_of(run, "activation", "net.0") == [0, 0, 1, 1, 2, 2, 3, 3]
    moved = {step: size * RATE for step, size in module.gradients().items()}
    assert_norms(run, "update", "net.0.weight", moved)
    means = {step: sum(losses) / 2 for step, losses in module.losses.items()}
    assert scalar(run, "loss") == pytest.approx(means, rel=1e-3)
