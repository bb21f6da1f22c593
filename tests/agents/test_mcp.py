"""Talks to a real ``layerscope mcp`` process through the SDK's own client."""

import json
import math
import os
import shutil
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from typer.testing import CliRunner

from layerscope._cli import app
from layerscope._mcp.bounds import MOST_CHARACTERS, bounded_json
from tests.store.sweep import record
from tests.support.paths import ROOT
from tests.support.small_runs import write_run

pytestmark = pytest.mark.slow

SPIKE, NAN, STEPS = 137, 411, 500


def loss(step):
    return {SPIKE: 900.0, NAN: math.nan}.get(step, 2 - step / STEPS)


def files_of(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("agents")
    runs = root / "runs"
    tensors = {("activation", "fc", "fc"): lambda step: [loss(step), 0]}
    write_run(runs / "long", tensors, STEPS, {"loss": loss})
    write_run(runs / "calm", {("activation", "fc", "fc"): lambda s: [2 - s / STEPS, 0]}, SPIKE + 9)
    wide = {("activation", f"b.{n}", f"b.{n}"): lambda step, n=n: [n, -n] for n in range(70)}
    write_run(runs / "wide", wide, 2)
    for number in range(22):
        record(runs / f"sweep/{number}", hparams={"lr": number / 100, "batch_size": 32})
    record(root / "outside", {"secret": {0: 1.0}})
    (runs / "link").symlink_to(root / "outside")
    shutil.copytree(runs / "sweep/0", runs / "leaky")
    shutil.rmtree(runs / "leaky/scalars")
    (runs / "leaky/scalars").symlink_to(root / "outside/scalars")
    return root


@pytest.fixture(scope="module")
def server(root):
    """Yields a function that calls a method of the client. Nothing may be written meanwhile."""
    if not os.environ.get("CI"):
        pytest.importorskip("mcp")
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, StdioServerParameters

    before = files_of(root)
    parameters = StdioServerParameters(
        command=sys.executable,
        args=["-m", "layerscope", "mcp", "runs"],
        env=os.environ | {"PYTHONPATH": str(ROOT / "src"), "LAYERSCOPE_HOME": str(root / "home")},
        cwd=root,
    )
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())
        client = Client(parameters, read_timeout_seconds=300)
        stack.enter_context(portal.wrap_async_context_manager(client))
        yield lambda method, *arguments: portal.call(getattr(client, method), *arguments)
    assert files_of(root) == before


@pytest.fixture
def ask(server):
    def ask(tool, *, fails=False, **arguments):
        result = server("call_tool", tool, arguments)
        [content] = result.content
        assert bool(result.is_error) == fails, content.text
        assert len(content.text) <= MOST_CHARACTERS
        return content.text if fails else json.loads(content.text, parse_constant=pytest.fail)

    return ask


def test_the_tools_are_described_and_read_only(server):
    tools = server("list_tools").tools
    names = ["list_runs", "diagnose", "describe", "layers", "curve", "compare"]
    assert [tool.name for tool in tools] == names
    for tool in tools:
        assert tool.description
        assert tool.annotations.read_only_hint
        assert all(each["description"] for each in tool.input_schema["properties"].values())


def test_runs_come_in_pages_with_the_settings_that_differ(ask):
    page = ask("list_runs", pattern="sweep/*", offset=20)
    assert page["total"] == 22
    rows = [(row["run"], row["settings"]) for row in page["runs"]]
    assert rows == [("sweep/20", {"lr": 0.2}), ("sweep/21", {"lr": 0.21})]
    assert ask("list_runs", pattern="lo*")["runs"][0]["finding"] == "non_finite"


def test_a_diagnosis_and_a_description(ask):
    first = ask("diagnose", run="long")["findings"][0]
    assert (first["kind"], first["layer"], first["step"]) == ("non_finite", "fc", NAN)
    assert first["advice"]
    rest = ask("diagnose", run="long", ignore=["non_finite"])["findings"]
    assert "non_finite" not in [finding["kind"] for finding in rest]
    assert ask("describe", run="long")["scalars"][0]["max"] == 900
    assert ask("describe", run="sweep/3")["settings"] == {"lr": 0.03, "batch_size": 32}


def test_layers_come_in_pages(ask):
    page = ask("layers", run="wide", offset=60)
    assert page["total"] == 70
    assert [row["activation_std"]["last"] for row in page["layers"]] == list(range(60, 70))
    [row] = ask("layers", run="wide", pattern="b.7", stat="min")["tensors"]
    assert (row["name"], row["last"]) == ("b.7", -7)


@pytest.mark.parametrize("what", [{"name": "loss"}, {"name": "fc", "kind": "activation"}])
def test_a_thinned_curve_keeps_the_spike_and_the_nan(ask, what):
    curve = ask("curve", run="long", points=10, **what)
    assert len(curve["rows"]) <= 10
    for start, _, _, high, is_bad in curve["rows"]:
        values = [loss(step) for step in range(start, min(start + curve["steps_per_row"], STEPS))]
        assert high == pytest.approx(np.nanmax(values), 1e-5)
        assert is_bad == np.isnan(values).any()
    close = ask("curve", run="long", first=NAN - 5, last=NAN + 5, **what)
    assert [row[0] for row in close["rows"] if row[-1]] == [NAN]


def test_a_comparison_has_the_settings_and_the_first_difference(ask):
    assert ask("compare", run="long", reference="calm")["first_divergence"]["step"] == SPIKE
    differing = ask("compare", run="sweep/1", reference="sweep/2")["settings_that_differ"]
    assert differing == {"lr": {"run": 0.01, "reference": 0.02}}


def test_nothing_outside_the_folder_is_read(ask, root):
    for name in ("../outside", "link", str(root / "outside"), f"file://{root}/outside", ""):
        assert "There is no run named" in ask("describe", run=name, fails=True)
        assert "There is no run named" in ask("compare", run="long", reference=name, fails=True)
    assert [row["run"] for row in ask("list_runs", pattern="l*")["runs"]] == ["leaky", "long"]
    assert "outside" in ask("curve", run="leaky", name="secret", fails=True)


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("diagnose", {"run": "lung"}, "Did you mean 'long'"),
        ("diagnose", {"ignore": ["nan"]}, "no kind of finding"),
        ("curve", {"name": "los"}, "Did you mean 'loss'"),
        ("curve", {"name": "fc", "stat": "std"}, "give its kind"),
        ("curve", {"name": "fc", "kind": "grad"}, "has the kinds activation"),
        ("curve", {"name": "loss", "points": 10**6}, "points"),
        ("layers", {"stat": "sdt"}, "Did you mean 'std'"),
    ],
)
def test_an_error_says_what_to_change(ask, tool, arguments, words):
    assert words in ask(tool, fails=True, **{"run": "long"} | arguments)


def test_a_huge_answer_is_cut_and_says_so():
    text = bounded_json({"rows": [{"name": "x" * 5000, "value": math.inf}] * 300})
    *rows, note = json.loads(text)["rows"]
    assert len(text) <= MOST_CHARACTERS
    assert (note, rows[0]["value"]) == (f"{300 - len(rows)} more left out", "Infinity")


def test_a_missing_sdk_gives_the_install_hint(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mcp.server.mcpserver", None)
    result = CliRunner().invoke(app, ["mcp", str(tmp_path)])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "pip install 'layerscope[mcp]'" in result.stderr
