"""`list_runs` and ``layerscope list``, on a folder with every kind of run."""

import csv
import io
import json
import math
import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

import layerscope
from layerscope._cli import app
from tests.store.sweep import MARKUP, build_sweep, record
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


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "80"})
    assert result.exit_code == status, result.output
    return result.stdout if status < 2 else result.stderr


def test_the_command_fits_80_columns_and_drops_no_setting(folder):
    text = command("list", folder)
    assert max(map(len, text.splitlines())) <= 80
    assert text.startswith("10 runs, 7 with a finding")
    assert "deep/er/nan: non_finite" in text
    assert f"seed={2**63 + 1}" in text
    assert "batch_size" not in text
    assert "batch_size=32" in command("list", folder, "--all-settings")


def test_the_command_sorts_with_what_is_missing_last(folder):
    def order(*options):
        runs = json.loads(command("list", folder, "--json", "--sort", *options))["runs"]
        return [run["run"] for run in runs]

    assert order("lr", "--descending")[:3] == ["deep/er/nan", "lr-10", "lr-2"]
    assert order("lr")[-2:] == ["garbled", "lost manifest"]
    assert order("val_loss", "--descending")[0] == "lr-2"
    assert "Did you mean 'val_loss'" in command("list", folder, "--sort", "valloss", status=2)


def test_csv_keeps_text_as_text_and_nan_apart_from_missing(folder):
    rows = {
        row["run"]: row for row in csv.DictReader(io.StringIO(command("list", folder, "--csv")))
    }
    assert (rows["lr-10"]["note"], rows["lr-10"]["seed"]) == (f"'{MARKUP}", str(2**63 + 1))
    assert (rows["deep/er/nan"]["val_loss"], rows["lr-10"]["val_loss"]) == ("nan", "")


def test_the_command_on_an_empty_folder(tmp_path):
    assert json.loads(command("list", tmp_path, "--json")) == {"runs": []}
    assert command("list", tmp_path, "--csv").startswith('"run","path"')


def test_a_comparison_shows_long_settings_whole_in_80_columns(tmp_path):
    for name in "ab":
        record(tmp_path / name, hparams={"commit": name * 40})
    text = command("compare", tmp_path / "a", tmp_path / "b")
    assert all(part in text for part in ("commit", "a" * 40, "b" * 40))


def test_a_comparison_begins_with_the_settings_that_differ(tmp_path):
    same = {"batch_size": 32, "clip": math.nan}
    record(a := tmp_path / "a", hparams=same | {"lr": 0.1, "fused": True, "epochs": 1})
    record(b := tmp_path / "b", hparams=same | {"lr": 0.1000001, "fused": 1, "epochs": 1.0, "x": 2})
    result = layerscope.compare(layerscope.open_run(a), layerscope.open_run(b))
    assert result.settings == {"lr": (0.1, 0.1000001), "fused": (True, 1), "x": (None, 2)}
    assert result.passed
    texts = [repr(result), result._repr_html_(), command("compare", a, b)]
    for name in ("out.html", "out.md"):
        command("compare", a, b, "-o", tmp_path / name)
        texts.append((tmp_path / name).read_text())
    for text in texts:
        assert "batch_size" not in text
        assert "1000001" in text.partition("fc0")[0]
