"""``layerscope diagnose`` as a gate, and over a folder of runs."""

import json
import os

import pytest

from tests.store.sweep import build_sweep, record


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    live = build_sweep(root)
    record(root / "preempted")
    [status] = (root / "preempted/status").iterdir()
    ending = {"status": "interrupted", "error": "SIGTERM"}
    status.write_text(json.dumps(json.loads(status.read_text()) | ending))
    yield root
    live.close()


@pytest.mark.parametrize(
    ("run", "options", "status"),
    [
        ("deep/er/nan", "", 1),
        ("deep/er/nan", "--fail-on dead_units", 0),
        ("deep/er/nan", "--fail-on dead_units --fail-on plateau,non_finite", 1),
        ("deep/er/nan", "--ignore non_finite", 0),
        ("crashed", "--fail-on dead_units", 1),
        ("preempted", "", 0),
        ("preempted", "--ignore plateau", 0),
        ("preempted", "--fail-on error", 1),
        ("preempted", "--fail-on error --ignore interrupted", 0),
        ("cut", "--fail-on error", 1),
        ("lr-2", "--fail-on warning", 0),
        ("lr-2", "--fail-on not_checked", 1),
        ("deep", "", 1),
        ("deep", "--ignore non_finite", 0),
    ],
)
def test_the_exit_status(cli, sweep, run, options, status):
    result = cli("diagnose", sweep / run, *options.split())
    assert result.exit_code == status
    if "--fail-on" in options:
        assert result.stdout.splitlines()[-1].startswith(["Passed", "Failed: "][status])


@pytest.mark.parametrize(
    ("run", "options", "words"),
    [
        ("lr-2", "--ignore nonfinite", "--ignore has no kind of finding named 'nonfinite'. Did"),
        ("lr-2", "--fail-on=", "--fail-on is empty"),
        ("lr-2", "--precision --fail-on error", "--precision takes one run"),
        ("deep", "--rank 0", "is a folder of runs"),
        ("lr-2/stats", "", "run"),
        ("missing", "--fail-on error", "missing"),
        ("garbled", "", "run.json"),
    ],
)
def test_bad_input_is_neither_a_pass_nor_a_fault(cli, sweep, run, options, words):
    result = cli("diagnose", sweep / run, *options.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_each_run_in_a_folder_gets_a_line_and_a_record(cli, sweep):
    failing = {"crashed", "deep/er/nan", "garbled", "killed", "lost manifest", "odd meta"}
    passing = {"cut", "live", "lr-2", "lr-10", "preempted"}
    records = json.loads(cli("diagnose", sweep, "--json").stdout)["runs"]
    passed = {os.path.relpath(each["path"], sweep): each["passed"] for each in records}
    assert passed == {name: name in passing for name in failing | passing}

    result = cli("diagnose", sweep, columns=160)
    _, *lines, total = filter(None, result.stdout.splitlines())
    assert (result.exit_code, len(lines)) == (1, len(passed))
    assert "failed  non_finite in the loss from step 7" in lines[2]
    assert total.startswith("6 of 11 runs failed.")
    assert list(json.loads(cli("diagnose", sweep / "deep", "--json").stdout)) == ["runs"]
