"""Reading a job: the ranks' rows merge into those of the whole tensors."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from layerscope import LayerscopeError, compare, open_run
from layerscope._api.run import source_of
from layerscope._cli import app
from layerscope._store.reader import RunReader
from layerscope._store.tables import rank_merge
from tests.stats.oracle import assert_figures, assert_histogram
from tests.store.jobs import Rank, start
from tests.store.synthetic import stats

pytestmark = pytest.mark.slow

STEPS = 12
# Each tensor's cuts, and the part that each of four ranks holds.
LAYOUTS = {
    ("weight", "replicated.weight"): ([], [0, 0, 0, 0]),
    ("weight", "sharded.weight"): ([7, 30, 30], [0, 1, 2, 3]),
    ("grad", "hybrid.weight"): ([11], [0, 1, 0, 1]),
    ("grad", "crossed.weight"): ([29], [1, 1, 0, 0]),
    ("activation", "batch"): ([10, 20, 30], [0, 1, 2, 3]),
}


def whole(kind, name, step):
    rng = np.random.default_rng([step, list(LAYOUTS).index((kind, name))])
    values = (rng.normal(size=40) * np.linspace(1, 9, 40) + np.arange(40)).astype(np.float32)
    values[step] = 0
    values[35] = np.nan if step == 5 else values[35]
    return values


def train(rank, number, steps):
    for step in steps:
        for (kind, name), (cuts, parts) in LAYOUTS.items():
            pieces = np.split(whole(kind, name, step), cuts)
            rank.add(step, kind, name, pieces[parts[number]], parts[number], len(pieces))
        rank.log(step, loss=step + number)
        rank.log(step, "recorder", time=100 + step + number, recorded=1, skipped=0, lr=0.1)
        # Ranks flush at different steps.
        if step % (number + 4) == 1:
            rank.flush()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    path = tmp_path_factory.mktemp("job")
    ranks = start(path, 4)
    for number, rank in enumerate(ranks):
        train(rank, number, range(STEPS))
        rank.flush()
    for rank in ranks[:2]:
        rank.close()
    yield path
    for rank in ranks[2:]:
        rank.close()


def show(*arguments):
    return CliRunner().invoke(app, ["show", *map(str, arguments)])


@pytest.mark.parametrize("most_bytes", [rank_merge.MOST_BYTES, 9000])
def test_rows_are_those_of_the_whole_tensors(job, monkeypatch, most_bytes):
    monkeypatch.setattr(rank_merge, "MOST_BYTES", most_bytes)
    batches = [batch.to_pylist() for batch in RunReader(job).batches()]
    assert (len(batches) > 1) == (most_bytes == 9000)
    seen = []
    for rows in batches:
        keys = [(row["kind"], row["name"], row["step"]) for row in rows]
        assert keys == sorted(keys)
        seen += keys
        for key, row in zip(keys, rows, strict=True):
            assert_figures(row, whole(*key))
            assert_histogram(row, whole(*key))
            assert (row["missing_parts"], row["calls"]) == (0, 1)
            assert row["order"] == list(LAYOUTS).index(key[:2])
            assert row["rank"] == row["part"] == (0 if row["parts"] == 1 else -1)
    assert sorted(seen) == sorted((*key, step) for key in LAYOUTS for step in range(STEPS))


@pytest.mark.parametrize("steps", [3, [0, 7], range(1, 11, 3), slice(9, None), 99])
def test_a_narrow_query_agrees_with_the_whole_table(job, monkeypatch, steps):
    run = open_run(job)
    everything = run.stats()
    monkeypatch.setattr(rank_merge, "MOST_BYTES", 3000)
    wanted = np.atleast_1d(np.arange(100)[steps])
    expected = everything[everything["step"].isin(wanted) & (everything["kind"] == "grad")]
    found = run.stats("grad", "*.weight", steps)
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True))


def test_scalars_are_averaged_and_steps_listed_once(job):
    run = open_run(job)
    assert run.scalars()["value"].tolist() == [step + 1.5 for step in range(STEPS)]
    steps = run.steps()
    assert steps["time"].tolist() == [103 + step for step in range(STEPS)]
    assert steps["recorded"].all()
    assert (steps["lr"] == 0.1).all()


def test_each_rank_can_be_read_apart(job):
    run = pickle.loads(pickle.dumps(open_run(job, rank=2)))
    assert run.stats(name="sharded.weight", steps=0)[["count", "part"]].values.tolist() == [[0, 2]]
    assert run.scalars()["value"].tolist() == [step + 2 for step in range(STEPS)]
    counts = "SELECT count(*) FROM stats UNION ALL SELECT count(*) FROM rank_stats"
    assert sorted(open_run(job).sql(counts).iloc[:, 0]) == [5 * STEPS, 20 * STEPS]
    assert "rank 2 of 4" in show(job, "--rank", 2).output
    assert json.loads(show(job, "--rank", 2, "--json").output)["scalars"][0]["min"] == 2
    for rank, message in [(4, "ranks 0 to 3"), (-1, "ranks 0 to 3"), ("1", "whole number")]:
        with pytest.raises(LayerscopeError, match=message):
            open_run(job, rank=rank)


def test_a_job_runs_until_its_last_rank_closes(job):
    meta = open_run(job).meta
    assert (meta["status"], meta["missing_ranks"]) == ("running", [])


def test_export_and_report_show_merged_rows(job, tmp_path):
    for command, name in [("export", "rows.parquet"), ("report", "report.html")]:
        result = CliRunner().invoke(app, [command, str(job), "-o", str(tmp_path / name)])
        assert result.exit_code == 0, result.output
    exported = pd.read_parquet(tmp_path / "rows.parquet")
    assert (len(exported), set(exported["count"])) == (5 * STEPS, {40})


@pytest.mark.parametrize("parts", [1, 2])
def test_a_nan_in_one_replica_is_not_hidden(tmp_path, monkeypatch, parts):
    monkeypatch.setattr(rank_merge, "_FOLDED_BYTES", 0)
    for number, rank in enumerate(start(tmp_path, 4)):
        if number == 3:
            rank.add(0, "custom", "extra", [1])
        rank.add(0, "weight", "w", [3, np.nan if number == 3 else 4], number % parts, parts)
        rank.close()
    row = open_run(tmp_path).stats("weight").iloc[0]
    assert (row["count"], row["nans"], row["order"]) == (2 * parts, 1, 0)


def test_several_values_of_a_step_are_averaged_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_merge, "_FOLDED_BYTES", 0)
    for rank, losses in zip(start(tmp_path, 3), [[1, 10], [2, 20, 7], [6, np.nan]], strict=True):
        for loss in losses:
            rank.log(0, loss=loss)
        rank.close()
    np.testing.assert_allclose(open_run(tmp_path).scalars()["value"], [3, np.nan, 7])


def test_a_unit_is_idle_only_if_it_is_in_every_part(tmp_path):
    for part, (units, idle) in enumerate([(8, 5), (0, 0), (8, 2)]):
        rank = Rank(tmp_path, part, 3)
        columns = {"units": units, "idle_units": idle, "dead_units": idle // 2}
        rank.writer.append("stats", stats([0], 1, part=part, parts=3, **columns))
        rank.close()
    row = open_run(tmp_path).stats().iloc[0]
    assert (row["units"], row["idle_units"], row["dead_units"]) == (8, 2, 1)


def test_a_dead_rank_is_named_and_its_parts_are_missed(tmp_path):
    for number, rank in enumerate(start(tmp_path, 4)):
        train(rank, number, range(8 if number == 1 else 10))
        rank.die() if number == 1 else rank.close()
    run = open_run(tmp_path)
    stretch = {"ranks": [1], "first_step": 7, "last_step": 9, "reason": "ended without closing"}
    assert (run.meta["status"], run.meta["missing_ranks"]) == ("interrupted", [stretch])
    assert not run.stats(steps=6)["missing_parts"].any()
    rows = run.stats(steps=7)
    assert rows["missing_parts"].tolist() == [0, 1, 0, 0, 1]
    assert rows["count"].tolist() == [40, 17, 40, 40, 30]
    assert "Missing: rank 1 from step 7" in show(tmp_path).output
    shown = json.loads(show(tmp_path, "--stat", "norm", "--kind", "weight", "--json").output)
    assert [tensor["last_step"] for tensor in shown["tensors"]] == [9, 6]


def test_a_comparison_does_not_pass_what_lacks_a_part(job, tmp_path):
    for number, rank in enumerate(start(tmp_path, 4)):
        train(rank, number, range(8 if number == 1 else STEPS))
        rank.die() if number == 1 else rank.close()
    comparison = compare(tmp_path, job, names=["*.weight", "batch"])
    assert not comparison.passed
    assert "lacks some ranks" in str(comparison)
    assert compare(tmp_path, job, names=["*.weight", "batch"], exclude="(missing ranks)").passed


def test_one_watching_rank_is_not_taken_for_all(tmp_path):
    rank = Rank(tmp_path, 0, 4)
    train(rank, 0, range(2))
    rank.close()
    run = open_run(tmp_path)
    assert run.stats(steps=0)["missing_parts"].tolist() == [0, 3, 1, 1, 3]
    stretch = {"ranks": [1, 2, 3], "first_step": 0, "last_step": 1, "reason": "not watched"}
    assert (run.meta["status"], run.meta["missing_ranks"]) == ("finished", [stretch])


def test_a_job_resumes_on_another_number_of_ranks(tmp_path):
    for size, options, steps in [(1, {}, range(4)), (3, {"start_step": 2}, range(2, 5))]:
        for part, rank in enumerate(start(tmp_path, size, resume=True, **options)):
            for step in steps:
                rank.add(step, "weight", "w", np.full(6 // size, size), part, size)
            rank.close()
    run = open_run(tmp_path)
    assert run.stats()[["count", "mean"]].values.tolist() == [[6, 1]] * 2 + [[6, 3]] * 3
    assert run.meta["missing_ranks"] == []
    assert open_run(tmp_path, attempt=0).stats()["mean"].tolist() == [1] * 4


def test_files_that_are_merged_away_during_a_scan_count_once(tmp_path, monkeypatch):
    ranks = start(tmp_path, 4)
    for number, rank in enumerate(ranks):
        train(rank, number, range(STEPS))
        rank.flush()
    monkeypatch.setattr(rank_merge, "MOST_BYTES", 6000)
    batches = RunReader(tmp_path).batches(columns=["count"])
    first = next(batches)
    for rank in ranks:
        rank.close()
    assert len(first) < 5 * STEPS
    counts = [count for batch in (first, *batches) for count in batch["count"].to_pylist()]
    assert counts == [40] * 5 * STEPS


def test_thinning_on_one_rank_leaves_no_partial_rows_but_bad_ones(tmp_path):
    steps = np.arange(4000)
    for part, cap in enumerate([100_000, 10**9]):
        rank = Rank(tmp_path, part, 2, max_bytes=cap)
        rows = stats(steps, 1, part=part, parts=2, nans=(steps == 33) * part)
        rank.writer.append("stats", rows)
        rank.close()
    run = open_run(tmp_path)
    [thinned] = run.meta["thinned"]
    rows = run.stats().set_index("step")
    assert set(steps[:: thinned["every"]]) <= set(rows.index) != set(steps)
    assert rows.index[rows["missing_parts"] > 0].tolist() == [33]


def test_events_count_once(tmp_path):
    for number, rank in enumerate(start(tmp_path, 3)):
        weight = {"name": "w", "layer": "", "role": "weight", "shape": [2]}
        output = {"name": "", "layer": "", "role": "activation", "shape": [number + 1]}
        rank.tell(
            (0, "tensors", {"tensors": [weight, output]}),
            (0, "modes", {"training": {"": True}}),
            (1, "tags", {"tags": {"host": number}}),
            (4, "tensors", {"tensors": [weight]}),
        )
        if number:
            rank.tell((2, "gap", {"last_step": 2 + number, "what": "stats", "reason": "full"}))
        rank.close()
    run = open_run(tmp_path)
    catalog = source_of(run).catalog()
    assert (catalog.replaced_steps, catalog.training) == ({4}, {"": [(0, True)]})
    assert catalog.tags == [(1, {"host": 0})]
    assert run.tensors["shape"].tolist() == [(2,), (1,)]
    assert [(gap["rank"], gap["last_step"]) for gap in run.meta["gaps"]] == [(1, 3), (2, 4)]
