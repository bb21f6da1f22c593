"""The options of `watch`, and its refusals."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

import layerscope
from layerscope import LayerscopeError
from layerscope._errors import UsageError
from tests.record import jobs
from tests.record.oracle import (
    DEFAULT_KINDS,
    assert_run,
    expected_rows,
    names_of,
    record,
    steps_of,
    whole_run,
)


@pytest.mark.parametrize("name", ["batch norm", "scaler, fused", "accumulation", "closure"])
def test_every(name, path):
    make = jobs.JOBS[name]
    run = record(make(), path, steps=8, every=3)
    assert_run(run, {key: v for key, v in expected_rows(make(), 8).items() if key[0] % 3 == 0})
    assert run.scalars()["step"].tolist() == list(range(8))
    assert run.steps()["recorded"].tolist() == [step % 3 == 0 for step in range(8)]


def test_a_skip_between_recorded_steps_still_counts(path):
    run = record(jobs.scaled(overflow_at={1}), path, steps=4, every=3)
    assert run.steps()["skipped"].tolist() == [False, True, False, False]
    assert steps_of(run, "grad", "fc.weight") == [0, 3]


@pytest.mark.parametrize("kind", [*DEFAULT_KINDS, "input"])
def test_one_kind_alone(kind, path):
    run = record(jobs.convolution(), path, kinds=[kind])
    assert_run(run, expected_rows(jobs.convolution(), kinds=[kind]))


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"include": "mid"}, {"mid"}),
        ({"include": ["inner*", "hea?"]}, {"inner", "inner.fc", "head"}),
        ({"exclude": ["inner*", "d*"]}, {"", "act", "mid", "head"}),
        ({"include_types": "Linear"}, {"inner.fc", "mid", "head"}),
        ({"include_types": ["ReLU", "Dropout"]}, {"act", "drop"}),
        ({"include_types": ["Linear"], "exclude": "head"}, {"inner.fc", "mid"}),
        ({"include_types": ["Linear"], "include": "inner*"}, {"inner.fc"}),
    ],
)
def test_filters(options, layers, path):
    def layer_of(kind, name):
        return name if kind.startswith("activation") else name.rpartition(".")[0]

    expected = {
        key: value
        for key, value in expected_rows(jobs.in_place()).items()
        if key[1] == "input" or layer_of(*key[1:3]) in layers
    }
    assert_run(record(jobs.in_place(), path, **options), expected)


def test_a_filter_may_name_the_second_owner_of_a_tied_weight(path):
    run = record(jobs.tied(), path, include="head")
    assert steps_of(run, "grad", "head.weight") == [0, 1, 2]
    assert names_of(run, "activation") == {"head"}


@pytest.mark.slow
def test_max_bytes_thins_the_oldest_statistics(path):
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path=path, max_bytes=200_000) as recorder:
        for step in range(600):
            job.step()
            if step % 50 == 0:
                recorder.flush()
    run = whole_run(path)
    assert run.meta["thinned"]
    assert sum(file.stat().st_size for file in (path / "stats").iterdir()) <= 200_000
    assert len(run.steps()) == 600


def test_keywords_win_over_config(path):
    run = record(jobs.plain(), path, config={"every": 5, "include_types": nn.Tanh}, every=2)
    assert steps_of(run, "activation") == [0, 2]


def test_each_default_path_is_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = set()
    for _ in range(3):
        with layerscope.watch(jobs.small_model()) as recorder:
            paths.add(Path(recorder.path).resolve())
    assert paths == set((tmp_path / "layerscope-runs").resolve().glob("*/"))
    assert len(paths) == 3


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = jobs.plain()
    with layerscope.watch(job.model, job.optimizer, path="runs/a"):
        monkeypatch.chdir(tmp_path / "runs")
        job.step()
    assert steps_of(whole_run(tmp_path / "runs" / "a"), "grad", "fc.weight") == [0]


def assert_untouched(job):
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in job.model.modules())
    assert not job.optimizer._optimizer_step_pre_hooks
    assert "step" not in vars(job.optimizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evry": 2}, "evry.*every"),
        ({"every": 0}, "every"),
        ({"every": 1.5}, "every"),
        ({"every": "often"}, "every"),
        ({"kinds": ["grads"]}, "grads.*grad"),
        ({"kinds": 3}, "kinds"),
        ({"budget": 0}, "budget"),
        ({"budget": 5}, "budget"),
        ({"budget": math.nan}, "budget"),
        ({"flush_seconds": -1}, "flush_seconds"),
        ({"flush_seconds": math.nan}, "flush_seconds"),
        ({"max_bytes": -1}, "max_bytes"),
        ({"include": "haed"}, "haed.*head"),
        ({"include": ["fc", "blocks.*"]}, r"blocks\.\*"),
        ({"include": []}, "include"),
        ({"include": [3]}, "include"),
        ({"exclude": "nothing"}, "nothing"),
        ({"exclude": "*"}, "exclude"),
        ({"include_types": "Conv2d"}, "Conv2d"),
        ({"include": "act", "include_types": "Linear"}, "include"),
    ],
    ids=str,
)
def test_a_bad_option_fails_at_once_and_leaves_nothing(options, message, tmp_path):
    job = jobs.plain()
    with pytest.raises(UsageError, match=f"(?s){message}"):
        layerscope.watch(job.model, job.optimizer, path=tmp_path / "runs" / "a", **options)
    assert list(tmp_path.iterdir()) == []
    assert_untouched(job)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda job: ("model",),
        lambda job: (None,),
        lambda job: ({},),
        lambda job: (nn.Linear,),
        lambda job: (job.model.state_dict(),),
        lambda job: ({"a": job.model, "b": None},),
        lambda job: ({1: job.model},),
        lambda job: (job.optimizer, job.model),
        lambda job: (job.model, "runs/a"),
        lambda job: (job.model, torch.optim.SGD),
        lambda job: (job.model, [job.optimizer, None]),
        lambda job: (job.model, [job.optimizer, job.optimizer]),
        lambda job: (job.model, object.__new__(torch.optim.SGD)),
    ],
)
def test_a_bad_model_or_optimizer_fails_at_once_and_leaves_nothing(arguments, tmp_path):
    job = jobs.plain()
    with pytest.raises(LayerscopeError, match=r"Module|model|optimizer"):
        layerscope.watch(*arguments(job), path=tmp_path / "a")
    assert list(tmp_path.iterdir()) == []
    assert_untouched(job)


def test_an_existing_run_is_never_overwritten(path):
    before = record(jobs.plain(), path).stats()
    job = jobs.plain()
    with pytest.raises(FileExistsError, match="already holds a run") as caught:
        layerscope.watch(job.model, job.optimizer, path=path)
    assert isinstance(caught.value, LayerscopeError)
    assert whole_run(path).stats().equals(before)
    assert_untouched(job)


@pytest.mark.parametrize("target", ["file", "file/below", ".", 7])
def test_a_path_that_cannot_hold_a_run(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("mine")
    job = jobs.plain()
    with pytest.raises(LayerscopeError):
        layerscope.watch(job.model, job.optimizer, path=target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    assert_untouched(job)
