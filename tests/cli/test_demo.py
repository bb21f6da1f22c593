import math

import pytest

import layerscope
from tests.support.report_files import Report

pytestmark = pytest.mark.slow

pytest.importorskip("torch")

FLOAT16_EXP_LIMIT = math.log(65504)


def test_the_fault_arises_by_itself_and_is_found(cli, tmp_path):
    result = cli("demo", "--path", tmp_path)
    assert result.exit_code == 0
    healthy, faulty = (layerscope.open_run(tmp_path / name) for name in ("healthy", "faulty"))
    assert all(finding.severity == "info" for finding in layerscope.diagnose(healthy))
    losses = healthy.scalars()["value"].to_list()
    assert losses[-1] < losses[0] / 2

    scores = faulty.stats("activation", "blocks.1.scores")
    onset = scores["step"][scores["max"] > FLOAT16_EXP_LIMIT].min()
    assert onset > 50
    headline = f"non_finite in 'blocks.1.softmax' from step {onset}"
    assert (result.stdout + result.stderr).count(headline) == 1
    assert layerscope.diagnose(faulty)[0].evidence["operation"] == "exp"
    assert f"layerscope ui {tmp_path}" in result.stdout

    wiring = layerscope.diagnose(tmp_path / "miswired")[0]
    assert (wiring.kind, wiring.layer) == ("wrong_axis", "blocks.1.softmax")
    assert f"{wiring.evidence['source']}\n    return scores.softmax(dim=-2)" in result.stdout

    report = Report((tmp_path / "report.html").read_bytes())
    assert [run["id"] for run in report.runs] == ["faulty", "healthy"]
    assert report.find("tensor", run="faulty")
    assert report.find("heatmap", run="faulty", kind="custom", tag="phase")

    again = cli("demo", "--path", tmp_path)
    assert (again.exit_code, again.stderr.count("\n")) == (2, 1)
    assert "already exists" in again.stderr


def test_with_no_path_it_takes_a_new_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("demo", "--steps", 1)
    (report,) = tmp_path.glob("layerscope-runs/*/report.html")
    assert result.exit_code == 0
    assert report.as_uri() in result.stdout
