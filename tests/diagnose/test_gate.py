"""`assert_healthy`, and the choice of findings by kind and severity."""

import ast
import json
import pickle

import numpy as np
import pytest

import layerscope
from layerscope._api.run import source_of
from layerscope._diagnose import engine
from layerscope._diagnose.gate import Gate
from layerscope._diagnose.kinds import FINDING_KINDS
from layerscope._views.status import describe_status
from tests.support.paths import ROOT
from tests.support.small_runs import write_run

TENSORS = {("activation", "fc", "fc"): lambda step: [1, -1]}


@pytest.fixture
def sound(tmp_path):
    return write_run(tmp_path / "sound", TENSORS)


@pytest.fixture
def plant(monkeypatch):
    """Make a list of rules report the given (kind, severity, step) and nothing else."""

    def plant(*found, rules="RULES"):
        findings = [
            layerscope.Finding(kind=kind, severity=severity, step=step, message="Seen.")
            for kind, severity, step in found
        ]
        monkeypatch.setattr(engine, rules, [lambda history: findings])

    return plant


def failures(run, **arguments):
    try:
        layerscope.assert_healthy(run, **arguments)
    except AssertionError as error:
        return [(finding.kind, finding.severity) for finding in error.findings]
    return []


def set_ending(run, status, error):
    [file] = (run / "status").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"status": status, "error": error}))


def test_the_error_says_what_where_and_what_to_do(tmp_path):
    tensors = {("activation", "fc", "fc"): lambda step: [1, np.nan if step >= 7 else -1]}
    path = write_run(tmp_path / "run", tensors, scalars={"loss": lambda s: [1, np.nan][s >= 7]})
    with pytest.raises(AssertionError) as caught:
        layerscope.assert_healthy(layerscope.open_run(path))
    first, *rest = str(caught.value).splitlines()
    assert first == f"non_finite in 'fc' from step 7, in the run at {path}"
    assert any(line.startswith("  Next: ") for line in rest)
    assert pickle.loads(pickle.dumps(caught.value)).findings[0].step == 7


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [("dead_units", "warning")]),
        ({"fail_on": "error"}, []),
        ({"fail_on": "info"}, [("dead_units", "warning"), ("overfitting", "info")]),
        ({"fail_on": ["error", "overfitting"]}, [("overfitting", "info")]),
        ({"fail_on": "non_finite, dead_units"}, [("dead_units", "warning")]),
        ({"ignore": "dead_units"}, []),
    ],
)
def test_severities_and_kinds_choose(sound, plant, arguments, expected):
    plant(("dead_units", "warning", 1), ("overfitting", "info", 5))
    assert failures(sound, **arguments) == expected


def test_a_consequence_is_neither_hidden_nor_blamed_on_its_cause(sound, plant):
    plant(("update_too_large", "warning", 1), ("non_finite", "error", 5))
    assert failures(sound) == failures(sound, fail_on="non_finite")
    assert failures(sound) == [("update_too_large", "error")]
    assert failures(sound, ignore="update_too_large") == [("non_finite", "error")]
    assert failures(sound, ignore="non_finite") == [("update_too_large", "warning")]
    assert failures(sound, ignore="non_finite", fail_on="error") == []


def test_a_suspect_goes_with_its_symptom_and_not_with_another_cause(sound, plant):
    plant(("plateau", "warning", 0))
    plant(("repeated_data", "warning", 0), rules="EXPLAINING_RULES")
    assert failures(sound, ignore="plateau") == []
    plant(("linear_model", "warning", 0), rules="WIRING_RULES")
    assert failures(sound, ignore="linear_model") == [("repeated_data", "warning")]


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        ("failed", "KeyError", "crashed"),
        ("interrupted", None, "crashed"),
        ("interrupted", "SIGTERM", "interrupted"),
        ("stopped", "slowdown", "interrupted"),
        ("exited", "SystemExit", "interrupted"),
    ],
)
def test_a_run_that_was_cut_short_fails_unless_that_is_ignored(sound, status, error, kind):
    set_ending(sound, status, error)
    for fail_on in ("warning", "dead_units", kind):
        assert failures(sound, fail_on=fail_on) == [(kind, "error")]
    assert failures(sound, ignore=kind) == []
    found = Gate.parse("error", None).judge(source_of(layerscope.open_run(sound)).reader).findings
    assert [each.kind for each in found].count(kind) == 1


def test_a_stopped_run_is_never_all_clear_and_fails_once(sound, plant):
    set_ending(sound, "stopped", "dead_units")
    assert layerscope.list_runs(sound)["verdict"][0].endswith("the training was interrupted")
    assert describe_status(layerscope.open_run(sound).meta) == "stopped because of dead_units"
    plant(("dead_units", "warning", 1), rules="WIRING_RULES")
    assert failures(sound) == [("dead_units", "warning")]
    assert failures(sound, fail_on="error") == [("interrupted", "error")]


def test_what_was_not_checked_does_not_pass(sound, tmp_path):
    assert failures(sound) == []
    empty = write_run(tmp_path / "empty", TENSORS, steps=0)
    assert failures(empty, fail_on="dead_units") == [("no_steps", "error")]
    assert failures(write_run(tmp_path / "paused", {})) == [("not_checked", "error")]
    with pytest.raises(FileNotFoundError):
        layerscope.assert_healthy(tmp_path / "missing")
    next((sound / "scalars").rglob("*.parquet")).write_bytes(b"broken")
    with pytest.warns(layerscope.LayerscopeWarning):
        assert ("not_checked", "error") in failures(sound)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"ignore": "dead_unit"}, "Did you mean 'dead_units'"),
        ({"ignore": ["warning"]}, "ignore has no kind"),
        ({"fail_on": "errors"}, "Did you mean 'error'"),
        ({"fail_on": "zzz"}, "non_finite.*and the severities"),
        ({"fail_on": []}, "fail_on is empty"),
        ({"fail_on": None}, "takes a name"),
        ({"fail_on": "plateau", "ignore": "plateau"}, "in both"),
        ({"run": None}, "not NoneType"),
    ],
)
def test_a_bad_argument_is_refused(sound, arguments, words):
    with pytest.raises(layerscope.LayerscopeError, match=words):
        layerscope.assert_healthy(**{"run": sound} | arguments)


def test_every_kind_that_a_rule_makes_can_be_named():
    made = set()
    for file in (ROOT / "src/layerscope/_diagnose").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            name = getattr(getattr(node, "func", None), "id", "")
            if name in ("Finding", "warning", "graph_rule"):
                given = [each.value for each in node.keywords if each.arg == "kind"] + node.args
                made |= {kind.value for kind in given[:1] if isinstance(kind, ast.Constant)}
    assert len(made) > 50
    assert made <= set(FINDING_KINDS)
