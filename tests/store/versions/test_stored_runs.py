"""The runs that each format version wrote must read the same for ever."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest

from layerscope import diagnose, open_run
from layerscope._query import digests
from layerscope._query.buckets import Buckets
from layerscope._query.scanning import RowFilter
from layerscope._store.incidents import find_incident
from layerscope._store.manifest import FORMAT_VERSION
from layerscope._store.reader import RunReader
from layerscope._store.tables import digest_files
from layerscope.compat.paramlake import ZarrModelAnalyzer
from tests.store.versions.answers import answers
from tests.store.versions.history import Job, values
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")

FORMATS = [f"format-{version}" for version in range(1, FORMAT_VERSION + 1)]
NAMES = {"weight": "0.weight", "grad": "0.weight", "buffer": "frozen"}
PINNED = {name: json.loads((FIXTURES / name / "answers.json").read_text()) for name in FORMATS}
# In the other runs, each step lowers this weight by the mean of the ranks' inputs.
START = np.arange(12, dtype=np.float32).reshape(4, 3)


def array(expected):
    dtype = {"bfloat16": ml_dtypes.bfloat16, "float32": np.float32}[expected["dtype"]]
    return np.frombuffer(bytes.fromhex(expected["bytes"]), dtype).reshape(expected["shape"])


def attempts(runs):
    """Return what the training loop saw in the first attempt, and in the second."""
    return json.loads((runs / "expected.json").read_text())


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return shutil.copytree(FIXTURES, tmp_path_factory.mktemp("formats") / "fixtures")


@pytest.fixture(params=FORMATS)
def runs(request, copies):
    return copies / request.param


def assert_keeps(found, pinned, place):
    """A later release may add columns and keys, and round a merged figure differently."""
    if isinstance(pinned, dict):
        assert pinned.keys() <= found.keys(), place
        for key, value in pinned.items():
            assert_keeps(found[key], value, f"{place}/{key}")
    elif isinstance(pinned, list):
        assert len(found) == len(pinned), place
        for index, value in enumerate(pinned):
            assert_keeps(found[index], value, f"{place}/{index}")
    elif isinstance(pinned, float):
        assert found == pytest.approx(pinned, rel=1e-12, abs=0), place
    else:
        assert found == pinned, place


@pytest.mark.slow
@pytest.mark.parametrize(("name", "view"), [(n, view) for n in FORMATS for view in PINNED[n]])
def test_every_answer_is_as_it_was(copies, name, view):
    assert_keeps(answers(copies / name, view), PINNED[name][view], view)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "version"),
    [("zarr", None), ("icechunk", None), ("icechunk", "release"), ("icechunk", "main")],
)
def test_the_whole_run_reads_as_it_was_recorded(runs, store, version):
    first, second = attempts(runs)
    steps = first if version == "main" else first[:2] + second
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
    assert (f"format-{meta['format_version']}", meta["status"]) == (runs.name, "finished")
    assert meta["damaged"] == meta["gaps"] == []


def test_its_tags_and_branches(runs):
    log = open_run(runs / "icechunk").versions()
    tagged = {tag: (row.step, row.branches) for row in log.itertuples() for tag in row.tags}
    assert tagged == {"early": (2, ["main", "retry"]), "release": (4, ["retry"])}
    early = open_run(runs / "icechunk", version="early")
    first, _ = attempts(runs)
    assert early.tensor("0.weight", step=2).tobytes() == array(first[2]["weight"]).tobytes()
    assert early.scalars()["step"].max() == early.snapshots()["step"].max() == 2


@pytest.mark.parametrize("name", ["job", "icechunk-job"])
def test_the_ranks_of_a_job_are_joined(runs, name):
    run = open_run(runs / name)
    for row in run.stats("weight").itertuples():
        assert (row.count, row.parts, row.missing_parts) == (12, 2, 0)
        assert row.norm == pytest.approx(np.linalg.norm(START - 1.5 * row.step), rel=1e-6)
    history = run.history("0.weight")
    assert history.values.tolist() == [(START - 1.5 * s).tolist() for s in history["step"].values]
    output = np.outer([1, 2], START.sum(axis=1))
    assert run.tensor("0", step=0, kind="activation").tolist() == output.tolist()
    assert open_run(runs / name, rank=1).tensor("0.weight", step=0).tolist() == START[2:].tolist()


def test_a_thinned_run_says_what_it_lacks(runs):
    run = open_run(runs / "thinned")
    stats, meta, history = run.stats("weight"), run.meta, run.history("0.weight")
    assert meta["thinned"] and len(stats) < 32
    assert stats["max"].tolist() == (11 - stats["step"]).tolist()
    kept = history["step"].values.tolist()
    assert sorted(kept + meta["thinned_snapshots"]["steps"]) == list(range(0, 33, 4))
    assert history.values.tolist() == [(START - step).tolist() for step in kept]


def test_a_digest_stands_for_its_segment(runs):
    reader, columns = RunReader(runs / "thinned"), digests.columns_for(["max"])
    (digest,) = digest_files.find(reader.folder)
    files, span = reader.segments("stats"), Buckets(0, digest.stride - 1, digest.stride)
    reading = digests.read(reader, files, RowFilter("stats", "weight"), columns, span)
    ((cell,),) = (batch.to_pylist() for batch in reading.batches)
    assert (reading.files, cell["name"]) == ([], "0.weight")
    assert (cell["max_lo"], cell["max_hi"]) == (11 - 31, 11)


def test_a_killed_run_counts_each_row_once(runs):
    run = open_run(runs / "killed")
    assert run.meta["status"] == "interrupted"
    assert len(list((runs / "killed/stats").iterdir())) == 4
    assert run.stats("weight")["max"].tolist() == [11, 10, 9]
    saved = run.tensor("eighths", step=0)
    assert (saved.dtype, saved.tolist()) == (ml_dtypes.float8_e4m3fn, [0, 0.125, 0.25, 0.375])


def test_a_failed_run_keeps_its_incident(runs):
    run = open_run(runs / "failed")
    incident = run.incident
    assert (run.meta["status"], incident.step, incident.has_weights) == ("failed", 2, True)
    (call,) = incident.inputs
    assert call.args[0].shape == (1, 3) and np.isnan(call.args[0]).all()
    stored = find_incident(RunReader(runs / "failed"))
    assert stored.array(stored.state["0.weight"]).tolist() == (START - 2).tolist()


def test_validation_is_read_apart_and_may_be_absent(copies):
    rows = open_run(copies / "format-2/validated").stats("activation", "0", phase="validation")
    assert rows[["step", "call", "max"]].values.tolist() == [
        [step, call, (call + 1) * (START - step - 1).sum(1).max()]
        for step in (1, 3)
        for call in (0, 1)
    ]
    for name in FORMATS:
        run = open_run(copies / name / "job")
        rows = run.stats(phase="validation")
        assert rows.empty and list(rows) == list(run.stats())


def test_marked_validation_is_read_with_the_training(copies):
    rows = open_run(copies / "format-2/marked").stats("activation", "0")
    assert dict(zip(rows["phase"], rows["max"], strict=True)) == {
        "train": START.sum(1).max(),
        "valid": (START - 1).sum(1).max(),
    }


def test_a_private_incident_leaves_only_its_record(copies):
    run = open_run(copies / "format-2/private")
    assert (run.meta["error"], run.incident.step) == ("NonFiniteError", 2)
    with pytest.raises(FileNotFoundError, match="private folder"):
        run.incident.inputs  # noqa: B018


@pytest.mark.parametrize(("store", "branch"), [("zarr", "main"), ("icechunk", "retry")])
def test_todays_writer_resumes_them(runs, tmp_path, store, branch):
    path, (_, second) = shutil.copytree(runs / store, tmp_path / store), attempts(runs)
    Job(path, store, start_step=4, branch=branch).train([4, 5]).close()
    run = open_run(path)
    assert run.scalars()["value"].tolist()[3:] == [second[1]["loss"], 2, 2]
    assert run.tensor("0.weight", step=2).tobytes() == array(second[0]["weight"]).tobytes()
    assert run.tensor("matrix", step=5).tobytes() == values("matrix", 5, 2).tobytes()
    indexes = sorted((path / "snapshots").iterdir())
    assert pq.read_schema(indexes[0]) == pq.read_schema(indexes[-1])


def test_paramlakes_analyzer_reads_the_epochs(runs):
    analyzer = ZarrModelAnalyzer(runs, run_id="paramlake")
    weights = analyzer.get_tensor_data("dense", "weights", "kernel")
    assert weights[:, 0, 0].tolist() == [-2, None, -6]


def test_the_stored_wiring_events_are_still_diagnosed(copies):
    found = {finding.kind: finding for finding in diagnose(copies / "format-2" / "miswired")}
    assert found["loss_broadcast"].evidence["source"].startswith("tests/fixtures/make_runs.py:")
    assert found["optimizer_reset"].step == 4


def test_a_skipped_spike_is_still_read_and_replayed(copies):
    torch = pytest.importorskip("torch")
    run = open_run(copies / "format-2" / "spiked")
    (incident,) = run.incidents
    assert (incident.step, incident.kind, run.incident) == (24, "spike", None)
    assert incident.samples.loc[0, ["sample", "dataset_index"]].tolist() == [2, 98]
    assert incident.replay(torch.nn.Linear(3, 1)).samples == ((0, 2),)
    (finding,) = (f for f in diagnose(run) if f.kind == "loss_spike")
    assert (finding.step, finding.evidence["skipped"]) == (24, 1)


def test_the_manual_and_the_stored_runs_hold_the_same_parts(pytestconfig):
    page = (pytestconfig.rootpath / "docs/format.md").read_text()
    newest, views = FIXTURES / FORMATS[-1], PINNED[FORMATS[-1]].values()
    folders = {path.name for path in newest.glob("*/*") if path.is_dir()}
    assert folders == set(re.findall(r"^(\w+)/", page, re.MULTILINE))
    words = set(re.findall(r"`(\w+)`", page))
    for table in ("stats", "scalars", "events", "snapshots"):
        assert set(pq.read_schema(next((newest / "zarr" / table).iterdir())).names) <= words
    types = {name for view in views for name in view["events"]["type"]}
    for name in ("miswired", "spiked", "light", "piped", "hung", "marked"):
        types |= set(pq.read_table(newest / name / "events")["type"].to_pylist())
    assert types == set(re.findall(r"^\| `(\w+)` \|", page.split("### events")[1], re.MULTILINE))


def test_a_stored_hang_is_still_found(copies):
    (found,) = (f for f in diagnose(copies / "format-2" / "hung") if f.kind == "hang")
    assert (found.step, found.layer, found.evidence["phase"]) == (2, "0", "forward")


def test_a_stored_light_step_names_the_layer_of_its_nan(copies):
    found = diagnose(copies / "format-2" / "light")[0]
    assert (found.kind, found.layer, found.step) == ("non_finite", "1", 34)


def test_stored_signals_are_those_of_the_training(copies):
    path = copies / "format-2" / "attentive"
    run, expected = open_run(path), json.loads(path.with_suffix(".json").read_text())
    entropies = [value for step in expected for value in step["entropy"]]
    assert list(run.signals("attention_entropy")["value"]) == pytest.approx(entropies, rel=1e-4)
    assert list(run.steps()["grad_norm_before_clip"]) == [step["norm"] for step in expected]
    assert open_run(copies / "format-1" / "zarr").signals().empty
