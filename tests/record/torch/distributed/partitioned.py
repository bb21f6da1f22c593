"""One small language model, trained on one global batch alone, by DeepSpeed and by FSDP1."""

import contextlib
import functools
import os
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import layerscope
from tests.record.torch.distributed.training import KINDS

STEPS, CALLS, CLIP = 4, 2, 0.05
# With a smaller eps, Adam would turn a gradient's rounding errors into whole updates.
ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
KEY = ["step", "kind", "name", "call"]
OPTIONS = {"kinds": KINDS, "quiet": True, "snapshot_every": 2}


class Net(nn.Module):
    """It has a tied weight, a frozen layer, a single number, and sizes that two do not divide."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.frozen = nn.Embedding(11, 6), nn.Linear(6, 6).requires_grad_(False)
        self.up, self.act, self.down = nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6)
        self.gate, self.head = nn.Linear(6, 1), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens))
        return self.head(x + self.gate(x).sigmoid() * self.down(self.act(self.up(x))))


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def new_optimizer(model, grouped=True):
    if not grouped:
        return torch.optim.AdamW(trained(model), **ADAM)
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [[p for name, p in named if name.endswith(end)] for end in ("weight", "bias")]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], **ADAM)


def loss_of(model, step, call, rank=0, world=1):
    generator = torch.Generator().manual_seed(10 * step + call)
    tokens = torch.randint(11, (8,), generator=generator).chunk(world)[rank]
    return nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % 11)


def train(model, optimizer, clip, rank=0, world=1, rec=None, by_closure=False):
    def passes(step):
        optimizer.zero_grad()
        total = 0
        for call in range(CALLS):
            (loss := loss_of(model, step, call, rank, world) / CALLS).backward()
            total += loss.item()
        clip()
        if rec:
            rec.log(loss=total)

    for step in range(STEPS):
        if by_closure:
            optimizer.step(functools.partial(passes, step))
        else:
            passes(step)
            optimizer.step()


def record_alone(path, grouped):
    model = Net()
    optimizer = new_optimizer(model, grouped)
    with layerscope.watch(model, optimizer, path=path, **OPTIONS) as rec:
        train(model, optimizer, lambda: nn.utils.clip_grad_norm_(trained(model), CLIP), rec=rec)
    return layerscope.open_run(path)


@contextlib.contextmanager
def counting_collectives():
    """Count this rank's collective operations, as its process groups do, and forbid warnings."""
    groups = dist.distributed_c10d._world.pg_map
    count = [-sum(group._get_sequence_number_for_group() for group in groups)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", layerscope.LayerscopeWarning)
        yield count
    count[0] += sum(group._get_sequence_number_for_group() for group in groups)


def start_deepspeed(rank, world):
    import deepspeed.comm.torch

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    deepspeed.comm.torch.build_shm_op = lambda: None  # Optional C++, which is slow to compile.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    deepspeed.init_distributed("gloo")
    return deepspeed


def zero(stage, **settings):
    """Return a config for one of ZeRO's stages, with buckets that fit a small model."""
    sizes = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    own = {"stage": stage, "stage3_param_persistence_threshold": 6, **dict.fromkeys(sizes, 1000)}
    return {"zero_optimization": own | settings, "zero_force_ds_cpu_optimizer": False}


def losses_of(run):
    return run.scalars().query("name == 'loss'")["value"].tolist()


def assert_as_alone(run, alone, rtol=1e-3, with_root=True):
    """Compare a job with one process. A large ``rtol`` compares only the norms."""
    assert (run.meta["gaps"], run.meta["status"]) == ([], "finished"), run.meta["gaps"]
    assert run.steps()["step"].tolist() == list(range(STEPS))
    ours, theirs = (r.stats(kind=KINDS).set_index(KEY).sort_index() for r in (run, alone))
    if not with_root:
        ours, theirs = (rows[rows["layer"] != ""] for rows in (ours, theirs))
    assert set(ours.index) == set(theirs.index) != set(), set(ours.index) ^ set(theirs.index)
    assert ours["count"].to_dict() == theirs["count"].to_dict()
    columns = ["norm"] if rtol > 1e-3 else ["mean", "std", "min", "max", "abs_mean", "norm"]
    # Each rank has the mean loss of its part, so its activation gradients are that much larger.
    is_larger = ours.index.get_level_values("kind") == "activation_grad"
    scale = np.where(is_larger, run.meta["world_size"], 1)[:, None]
    np.testing.assert_allclose(ours[columns] / scale, theirs[columns], rtol=rtol, atol=rtol / 500)
    np.testing.assert_allclose(losses_of(run), losses_of(alone), rtol=rtol)
    for column in ("lr", "grad_norm_before_clip"):
        np.testing.assert_allclose(run.steps()[column], alone.steps()[column], rtol=rtol)
    signals = [r.signals("adam_rms").sort_values(["step", "layer"]) for r in (run, alone)]
    assert signals[0]["layer"].tolist() == signals[1]["layer"].tolist() != []
    np.testing.assert_allclose(signals[0]["value"], signals[1]["value"], rtol=rtol)
    weights = [r.tensors.query("role == 'parameter'").set_index("name") for r in (run, alone)]
    for column in ("shape", "aliases", "frozen"):
        assert weights[0][column].to_dict() == weights[1][column].to_dict()
    assert run.layers["parameters"].tolist() == alone.layers["parameters"].tolist()
    assert_snapshots_right_or_explained(run, alone, rtol)
    assert_healthy(run)


def assert_snapshots_right_or_explained(run, alone, rtol):
    absent = " ".join(entry["what"] for entry in run.meta["unobserved"])
    names = [name for name, _ in Net().named_parameters()]
    stored = [name for name in names if f"snapshots of weight {name!r}" not in absent]
    assert len(stored) > len(names) / 2
    for name in stored:
        ours, theirs = (np.float32(r.tensor(name, step=2)) for r in (run, alone))
        np.testing.assert_allclose(ours, theirs, atol=rtol, strict=True)


def assert_healthy(run):
    assert not (found := [f for f in layerscope.diagnose(run) if f.severity != "info"]), found
