"""Runs that format version 1 wrote must read the same for ever."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from layerscope import open_run

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
FIRST, SECOND = json.loads((FIXTURES / "expected.json").read_text())
NAMES = {"weight": "0.weight", "grad": "0.weight", "buffer": "frozen"}


def array(expected):
    dtype = {"bfloat16": ml_dtypes.bfloat16, "float32": np.float32}[expected["dtype"]]
    return np.frombuffer(bytes.fromhex(expected["bytes"]), dtype).reshape(expected["shape"])


@pytest.fixture
def runs(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "runs")


@pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")
@pytest.mark.parametrize(
    ("store", "version", "steps"),
    [
        ("zarr", None, FIRST[:2] + SECOND),
        ("icechunk", None, FIRST[:2] + SECOND),
        ("icechunk", "release", FIRST[:2] + SECOND),
        ("icechunk", "main", FIRST),
    ],
)
def test_the_whole_run_reads_as_it_was_recorded(runs, store, version, steps):
    run, trained = open_run(runs / store, version=version), steps[:-1]
    assert run.scalars()["value"].tolist() == [step["loss"] for step in trained]
    assert run.steps()["step"].tolist() == [0, 1, 2, 3]
    assert "0" in set(run.layers["layer"])
    assert set(run.stats()["kind"]) >= {"weight", "buffer", "grad", "update", "activation"}
    assert len(run.snapshots()) == 8
    for kind, name in NAMES.items():
        rows = run.stats(kind=kind, name=name).itertuples()
        for row, step in zip(rows, trained, strict=True):
            values = array(step[kind]).astype(np.float64)
            assert (row.count, row.min, row.max) == (values.size, values.min(), values.max())
            assert row.norm == pytest.approx(np.linalg.norm(values), rel=1e-5)
            assert run.histogram(name, kind=kind, step=row.step).counts.sum() == values.size
        stored = [array(step[kind]) for step in steps[::2] if kind in step]
        history = run.history(name, kind=kind).values
        assert (history.dtype, history.tobytes()) == (stored[0].dtype, np.stack(stored).tobytes())
    meta = run.meta
    assert (meta["format_version"], meta["status"]) == (1, "finished")
    assert meta["damaged"] == meta["gaps"] == []


def test_its_tags_and_branches(runs):
    log = open_run(runs / "icechunk").versions()
    tagged = {tag: (row.step, row.branches) for row in log.itertuples() for tag in row.tags}
    assert tagged == {"early": (2, ["main", "retry"]), "release": (4, ["retry"])}
    early = open_run(runs / "icechunk", version="early")
    assert early.tensor("0.weight", step=2).tobytes() == array(FIRST[2]["weight"]).tobytes()
    assert early.scalars()["step"].max() == early.snapshots()["step"].max() == 2
