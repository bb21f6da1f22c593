"""A pipeline on real ranks gives the run of one process that accumulates the same micro-batches."""

import contextlib
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import layerscope
from tests.support.paths import ROOT
from tests.support.replicas import assert_same_rows

pytestmark = pytest.mark.slow

MICRO_BATCHES, STEPS = 4, 12


class Block(nn.Module):
    """Its two layers share a weight, which makes a split backward pass visit a node twice."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh()
        self.b.weight = self.a.weight

    def forward(self, x):
        return x + self.b(self.act(self.a(x)))


class Checkpointed(Block):
    calls = 0

    def forward(self, x):
        def twice(y):
            return self.act(2 * self.act(y))

        # A stage's shape inference calls `autograd.grad`, which such a checkpoint refuses.
        self.calls, y = self.calls + 1, self.a(x)
        return x + self.b(checkpoint(twice, y, use_reentrant=True) if self.calls > 2 else twice(y))


def build(count, spoil, block=Block):
    torch.manual_seed(0)
    parts = [block() for _ in range(count)]
    if spoil is not None:
        calls = iter(range(1000))
        parts[spoil].act.forward = lambda x: x.tanh() * (torch.nan if next(calls) > 20 else 1)
    return nn.Sequential(*parts)


def batches():
    random = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        yield (x := torch.randn(32, 8, generator=random)), x.argmax(1)


def in_one_process(path, count, block=Block):
    model = build(count, None, block)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    named = {f"stage{number}": part for number, part in enumerate(model)}
    with layerscope.watch(named, optimizer, path=path, quiet=True) as rec:
        for x, y in batches():
            optimizer.zero_grad()
            total = 0
            for part, target in zip(x.chunk(MICRO_BATCHES), y.chunk(MICRO_BATCHES), strict=True):
                loss = functional.cross_entropy(model(part), target) / MICRO_BATCHES
                loss.backward()
                total += loss.item()
            optimizer.step()
            rec.log(loss=total)
    return layerscope.open_run(path)


def train(rank, world, path, schedule, count, way, traced=False, spoil=None, block=Block):
    from torch.distributed import pipelining

    if way == "track":
        tracked = layerscope.track(path=path, quiet=True)(train)
        return tracked(rank, world, path, schedule, count, None, traced, spoil, block)
    model, cpu, own = build(count, spoil, block), torch.device("cpu"), range(rank, count, world)
    if traced:
        points = {str(n): pipelining.SplitPoint.BEGINNING for n in range(1, count)}
        pipe = pipelining.pipeline(model, (torch.ones(8, 8),), split_spec=points)
    held = nn.ModuleList(pipe.get_stage_module(n) if traced else model[n] for n in own)
    optimizer, rec = torch.optim.SGD(held.parameters(), 0.1), None
    watched = held if len(held) > 1 else held[0]
    if way == "watch first":
        rec = layerscope.watch(watched, optimizer, path=path, quiet=True)
    stages = [
        pipe.build_stage(n, cpu) if traced else pipelining.PipelineStage(model[n], n, count, cpu)
        for n in own
    ]
    runner = getattr(pipelining, schedule)(
        stages if len(stages) > 1 else stages[0], MICRO_BATCHES, functional.cross_entropy
    )
    if way == "watch":
        rec = layerscope.watch(watched, optimizer, path=path, quiet=True)
    with rec or contextlib.nullcontext():
        for step, (x, y) in enumerate(batches()):
            optimizer.zero_grad()
            inputs, losses = [x] * (rank == 0), []
            runner.step(*inputs, target=y if rank else None, losses=losses)
            optimizer.step()
            if rec and losses:
                rec.log(loss=sum(losses) / MICRO_BATCHES)
            if step == 5 and spoil is None and block is Block:
                runner.eval(*inputs, target=y if rank else None)
    dist.barrier()
    return [parameter.detach().numpy() for parameter in held.parameters()]


def train_twice(rank, world, path, schedule, count, way, traced):
    recorded = train(rank, world, path, schedule, count, way, traced)
    np.testing.assert_equal(recorded, train(rank, world, None, schedule, count, None, traced))


@pytest.mark.parametrize(
    ("schedule", "count", "way", "traced"),
    [
        ("ScheduleGPipe", 2, "watch", False),
        ("Schedule1F1B", 2, "track", False),
        ("ScheduleInterleaved1F1B", 4, "watch first", False),
        ("ScheduleInterleavedZeroBubble", 4, "track", False),
        ("Schedule1F1B", 2, "watch", True),
        ("ScheduleGPipe", 2, "track", True),
    ],
)
def test_a_pipeline_matches_one_process(ranks, tmp_path, schedule, count, way, traced):
    ranks(2, train_twice, tmp_path / "run", schedule, count, way, traced)
    ours, whole = layerscope.open_run(tmp_path / "run"), in_one_process(tmp_path / "whole", count)
    assert (list(ours.steps()["step"]), ours.meta["gaps"]) == (list(range(STEPS)), [])
    np.testing.assert_allclose(
        ours.scalars().query("name == 'loss'")["value"],
        whole.scalars().query("name == 'loss'")["value"],
        rtol=1e-4,
    )

    rows, expected = ours.stats(), whole.stats()
    assert not rows["missing_parts"].any()
    # Only the first stage's input is the model's.
    expected = expected[(expected["kind"] != "input") | (expected["layer"] == "stage0")]
    if traced:
        # The tracer keeps the whole model's paths, within a module of its own.
        rows = rows[~rows["name"].astype(str).str.fullmatch(r"stage\d\.\d")]
        rows["name"] = [re.sub(r"^(stage\d)\.\d", r"\1", name) for name in rows["name"]]
        rows["name"] = [re.sub(r"\.b\.weight", ".a.weight", name) for name in rows["name"]]
    assert_same_rows(rows, expected)
    assert set(ours.stats(phase="validation")["step"]) == {5}
    stages = [name[:6] for name in ours.layers.dropna(subset="order").sort_values("order")["layer"]]
    assert stages == sorted(stages)
    assert all(name.startswith("stage") for name in (*ours.layers["layer"], *ours.tensors["name"]))
    assert [found for found in layerscope.diagnose(ours) if found.severity != "info"] == []
    assert "the loss" not in [entry["what"] for entry in ours.meta["unobserved"]]


@pytest.mark.parametrize(
    ("schedule", "count"), [("ScheduleGPipe", 2), ("Schedule1F1B", 2), ("ScheduleLoopedBFS", 4)]
)
def test_a_reentrant_checkpoints_gradients_keep_their_calls(ranks, tmp_path, schedule, count):
    ranks(2, train, tmp_path / "run", schedule, count, "watch", False, None, Checkpointed)
    ours = layerscope.open_run(tmp_path / "run")
    whole = in_one_process(tmp_path / "whole", count, Checkpointed)
    assert_same_rows(ours.stats("activation_grad"), whole.stats("activation_grad"))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_nan_is_traced_to_its_stage(ranks, tmp_path, stage):
    ranks(2, train, tmp_path, "ScheduleInterleaved1F1B", 4, "track", False, stage)
    first = layerscope.diagnose(layerscope.open_run(tmp_path))[0]
    assert (first.kind, first.step, first.layer) == ("non_finite", 5, f"stage{stage}.act")


def test_a_stored_pipeline_is_read_in_the_order_of_its_stages():
    run = layerscope.open_run(ROOT / "tests/fixtures/format-2/piped")
    assert list(run.layers["layer"]) == ["stage0", "stage0.0", "stage1", "stage1.0"]
    assert run.stats("activation", "stage1")["mean"].tolist() == [8, 8]


def train_in_two_copies(rank, world, path, has_optimizer):
    """Two pipelines of two stages, of which each takes half of the batch."""
    from torch.distributed import pipelining

    copy, number = divmod(rank, 2)
    pipelines = [dist.new_group([first, first + 1]) for first in (0, 2)]
    peers = [dist.new_group([first, first + 2]) for first in (0, 1)]
    part = build(2, None)[number]
    stage = pipelining.PipelineStage(part, number, 2, torch.device("cpu"), group=pipelines[copy])
    runner = pipelining.Schedule1F1B(stage, MICRO_BATCHES, functional.cross_entropy)
    optimizer = torch.optim.SGD(part.parameters(), 0.1)
    with layerscope.watch(part, optimizer if has_optimizer else None, path=path, quiet=True):
        for batch in batches():
            x, y = (t.view(MICRO_BATCHES, 2, 4, -1)[:, copy].flatten(0, 1) for t in batch)
            optimizer.zero_grad()
            runner.step(*[x] * (number == 0), target=y[:, 0] if number else None)
            for parameter in part.parameters():
                dist.all_reduce(parameter.grad.div_(2), group=peers[number])
            optimizer.step()
    dist.barrier()


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_pipelines_side_by_side_share_the_batch(ranks, tmp_path, has_optimizer):
    ranks(4, train_in_two_copies, tmp_path / "run", has_optimizer)
    ours, whole = layerscope.open_run(tmp_path / "run"), in_one_process(tmp_path / "whole", 2)
    kinds = ["weight", "activation", "update"] + ["grad"] * has_optimizer
    assert_same_rows(ours.stats(kinds), whole.stats(kinds))
    assert not ours.stats()["missing_parts"].any()
