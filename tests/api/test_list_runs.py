"""`list_runs` and ``layerscope list``, on a folder with every kind of run."""

import math
import shutil

import pandas as pd
import pytest

import layerscope
from tests.store.sweep import build_sweep, record
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::layerscope.LayerscopeWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    live = build_sweep(root)
    yield root
    live.close()


@pytest.fixture(scope="module")
def table(folder):
    return layerscope.list_runs(folder).set_index("run")


def test_each_run_has_one_row_in_natural_order(folder, table):
    assert list(table.index) == [
        *("crashed", "cut", "deep/er/nan", "garbled", "killed", "live", "lost manifest"),
        *("lr-2", "lr-10", "odd meta"),
    ]
    assert table.loc["deep/er/nan", "path"] == str(folder / "deep/er/nan")


def test_no_bad_run_looks_healthy(table):
    found = {run: (row.status, row.finding) for run, row in table.iterrows()}
    assert found == {
        "crashed": ("failed", "crashed"),
        "cut": ("finished", "unreadable"),
        "deep/er/nan": ("finished", "non_finite"),
        "garbled": ("damaged", "unreadable"),
        "killed": ("interrupted", "crashed"),
        "live": ("running", None),
        "lost manifest": ("damaged", "unreadable"),
        "lr-2": ("finished", None),
        "lr-10": ("finished", None),
        "odd meta": ("damaged", "unreadable"),
    }
    assert table.loc["deep/er/nan", ["severity", "finding_step"]].tolist() == ["error", 7]
    assert "run.json is damaged" in table.loc["garbled", "message"]
    assert pd.isna(table.loc["garbled", "steps"])


def test_losses_are_the_last_and_the_best(table):
    assert table.loc["lr-2", ["steps", "loss", "val_loss", "best_val_loss"]].tolist() == [
        *(12, 1 / 12, 0.75, 0.5)
    ]
    assert math.isnan(table.loc["deep/er/nan", "loss"])
    assert table.loc["deep/er/nan", "best_val_loss"] == 2


def test_a_loss_that_is_rare_and_has_another_name(tmp_path):
    record(tmp_path, {"train/loss": {0: 3.0, 2: 2.0}, "eval/loss": {2: 4.0}}, flushes=6)
    (row,) = layerscope.list_runs(tmp_path).to_dict("records")
    assert (row["run"], row["loss"], row["val_loss"]) == (tmp_path.name, 2, 4)


def test_hyperparameters_keep_their_names_and_values(table):
    assert table.loc["lr-2", ["lr", "hparams.steps", "hparams.hparams.steps"]].tolist() == [
        *(0.002, 500, 1)
    ]
    assert table.loc["lr-10", "seed"] == 2**63 + 1
    assert pd.isna(table.loc["crashed", "seed"])
    assert list(table[table["lr"] > 0.05].index) == ["deep/er/nan"]


def test_runs_of_format_1(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "old")
    runs = layerscope.list_runs(tmp_path)
    assert len(runs) == len(list(tmp_path.rglob("run.json")))
    for row in runs.itertuples():
        run = layerscope.open_run(row.path)
        faults = [f.kind for f in layerscope.diagnose(run) if f.severity != "info"]
        assert (row.status, row.finding) == (run.meta["status"], next(iter(faults), None))


def test_folders_without_runs(tmp_path):
    assert list(layerscope.list_runs(tmp_path).columns[:4]) == ["run", "path", "status", "steps"]
    with pytest.raises(layerscope.LayerscopeError, match="does not exist"):
        layerscope.list_runs(tmp_path / "none")


@pytest.mark.slow
def test_runs_in_an_object_store(s3):
    url = s3.url("sweep")
    for name in ("a", "b/c"):
        record(f"{url}/{name}", hparams={"name": name}, storage_options=s3.storage_options)
    runs = layerscope.list_runs(url, storage_options=s3.storage_options)
    assert runs[["path", "name", "steps"]].to_numpy().tolist() == [
        [f"{url}/{name}", name, 12] for name in ("a", "b/c")
    ]
