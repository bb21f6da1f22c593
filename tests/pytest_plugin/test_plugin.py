"""Runs a user's tests in a real pytest, which loads the plugin through its entry point."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

# Each of the user's tests, its outcome, and words in its report.
EXPECTED = {
    "sound": ([], ""),
    "second_model_is_miswired": (["failure"], "examples_mix"),
    "ignored": ([], ""),
    "only_errors": ([], ""),
    "watched_and_left_open": (["failure"], "examples_mix"),
    "nothing_trained": (["failure"], "saw no training"),
    "never_stepped": (["failure"], "saw no training"),
    "misspelt": (["failure"], "Did you mean 'examples_mix'"),
    "own_failure": (["failure"], "KeyError"),
    "skipped": (["skipped"], ""),
    "in_a_class": (["failure"], "non_finite"),
    "recorder_without_the_fixture": ([], ""),
}


@pytest.fixture
def run_pytest(tmp_path):
    """Runs pytest in an empty project, with the entry point that pyproject.toml declares."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [(name, module)] = project["entry-points"]["pytest11"].items()
    (info := tmp_path / "site/stand_in-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    (tmp_path / "project").mkdir()
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", info.parent))),
    }

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-p", name, f"--basetemp={tmp_path / 'tmp'}"]
        options = {"cwd": tmp_path / "project", "env": environment, "text": True}
        return subprocess.run([*command, *arguments], capture_output=True, **options)

    return run


@pytest.mark.torch
def test_a_finding_fails_the_test_itself(run_pytest, tmp_path):
    shutil.copy(Path(__file__).with_name("user_cases.py"), tmp_path / "project/test_user.py")
    output = run_pytest(f"--junitxml={tmp_path / 'report.xml'}").stdout
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    reports = [(case.get("name").removeprefix("test_"), list(case)) for case in cases]
    outcomes = [(name, [part.tag for part in parts]) for name, parts in reports]
    assert outcomes == [(name, tags) for name, (tags, _) in EXPECTED.items()], output
    for name, parts in reports:
        assert EXPECTED[name][1] in "".join(part.get("message") for part in parts), output
    assert "non_finite" in output.partition("Captured stdout teardown")[2][:200]
    left = {path.name for path in (tmp_path / "project").iterdir()}
    assert left <= {"test_user.py", "__pycache__", ".pytest_cache"}


def test_the_plugin_loads_nothing_heavy(run_pytest, tmp_path):
    (tmp_path / "project/test_user.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    ours = {name for name in sys.modules if name.startswith(('layerscope.', 'numpy'))}\n"
        "    assert ours == {'layerscope._errors', 'layerscope._pytest'}\n"
    )
    result = run_pytest("-W", "error")
    assert result.returncode == 0, result.stdout + result.stderr
