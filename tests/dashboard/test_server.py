"""What the server refuses, and how the command starts and stops."""

import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from layerscope._cli import app
from layerscope._dashboard import server
from tests.dashboard.serving import Client, serve, unpack
from tests.store import sweep
from tests.store.synthetic import new_writer, stats


def record(path, steps=10, **options):
    writer = new_writer(path, **options)
    writer.append("stats", stats(range(steps)))
    writer.close()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    base = tmp_path_factory.mktemp("site")
    root = base / "served"
    record(base / "served-not")
    for name in ("good", "linked file", "linked table", "linked manifest", "cut", "broken"):
        record(root / name)
    (root / "linked run").symlink_to(base / "served-not")
    for name, pattern in (("file", "stats/*"), ("table", "stats"), ("manifest", "run.json")):
        inside = next((root / f"linked {name}").glob(pattern))
        shutil.rmtree(inside) if inside.is_dir() else inside.unlink()
        inside.symlink_to(next((base / "served-not").glob(pattern)))
    next((root / "cut").glob("stats/*")).write_bytes(b"PAR1")
    (root / "broken" / "run.json").write_text("{")
    with serve(root) as client:
        yield root, client


@pytest.mark.filterwarnings("ignore::layerscope.LayerscopeWarning")
def test_nothing_outside_the_folder_is_served(site):
    root, client = site
    for run in ("../served-not", "good/../../served-not", f"{root}-not", "linked run", ""):
        assert "no run" in client.get("run", 404, run=run)["error"]
    for run in ("linked table", "linked manifest"):
        assert "outside" in client.get("run", 422, run=run)["error"]
    assert client.get("heatmap", run="linked file", kind="grad", stat="norm")["names"] == []
    for target in ("/../dashboard/server.py", "/%2e%2e/text.py", "/good/run.json", "/api/warm"):
        assert client.request(target)[0].status == 404


@pytest.mark.filterwarnings("ignore::layerscope.LayerscopeWarning")
def test_damage_is_told(site):
    runs = {run["id"]: run for run in site[1].get("runs")["runs"]}
    assert "run.json is damaged" in runs["broken"]["error"]
    assert "error" not in runs["good"]
    assert "run.json is damaged" in site[1].get("run", 422, run="broken")["error"]
    assert site[1].get("run", run="cut")["meta"]["damaged"][0]["file"].startswith("stats/")


def test_the_host_header_and_method_are_checked(site):
    client = site[1]
    for host in ("localhost", f"LOCALHOST:{client.port}", "127.0.0.1:1", "[::1]:80"):
        assert client.request("/api/runs", Host=host)[0].status == 200
    for host in (
        "other.test",
        "localhost.other.test",
        "127.0.0.1.test",
        "localhost@other.test",
        "",
    ):
        assert client.request("/api/runs", Host=host)[0].status == 400
    for method in ("POST", "PUT", "DELETE"):
        assert client.request("/api/runs", method)[0].status == 405
    response, body = client.request("/")
    assert b"<main" in body
    assert "default-src 'none'" in response.getheader("content-security-policy")
    assert "unsafe" not in response.getheader("content-security-policy")


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"kind": "grads"}, 400, "Did you mean 'grad'"),
        ({"kind": None}, 400, "kind is missing"),
        ({"stat": "ratio"}, 400, "Only the kind update"),
        ({"stat": "'; --"}, 400, "Unknown statistic"),
        ({"width": 0}, 400, "width must be"),
        ({"width": 10**9}, 400, "width must be"),
        ({"first": -1}, 400, "whole number"),
        ({"last": "1e3"}, 400, "whole number"),
        ({"last": 10**17}, 400, "must be steps"),
        ({"first": 5, "last": 4}, 400, "is after"),
        ({"tag": "phase"}, 400, "go together"),
        ({"tag": "phase", "value": "a"}, 404, "No tag"),
        ({"name": "fc0.wieght"}, 404, "Did you mean 'fc0.weight'"),
        ({"name": "x" * 5000}, 400, "longer than"),
    ],
)
def test_bad_parameters_get_a_sentence(site, changes, status, words):
    ask = {"run": "good", "kind": "grad", "name": "fc0.weight", "stat": "norm"} | changes
    assert words in site[1].get("series", status, **ask)["error"]


def test_a_token_is_needed_beyond_loopback(site, monkeypatch):
    assert server.token_for("127.0.0.1") is server.token_for("::1") is None
    assert server.token_for("0.0.0.0") != server.token_for("0.0.0.0")
    # The test's own server stays on loopback.
    monkeypatch.setattr(server, "token_for", lambda address: "made-up")
    with serve(site[0]) as client:
        assert client.url.endswith("/?token=made-up")
        for target in ("/", "/main.js", "/api/runs", "/?token=wrong", "/?token=%C3%A9"):
            assert client.request(target)[0].status == 401
        response, _ = client.request("/?token=made-up")
        assert (response.status, response.getheader("location")) == (303, "./")
        cookie, _, attributes = response.getheader("set-cookie").partition(";")
        assert "HttpOnly" in attributes
        assert client.request("/api/runs", Cookie=cookie)[0].status == 200
        assert client.request("/api/runs", Cookie=cookie + "x")[0].status == 401
        assert client.request("/api/runs", Cookie=cookie, Host="other.test")[0].status == 400


def test_runs_that_appear_or_are_replaced_are_seen(tmp_path):
    with serve(tmp_path) as client:
        assert client.get("runs")["runs"] == []
        for steps in (10, 4):
            record(tmp_path / "a" / "b", steps, meta={"steps": steps})
            assert client.get("run", run="a/b")["last_step"] == steps - 1
            assert client.get("runs")["runs"][0]["last_step"] == steps - 1
            shutil.rmtree(tmp_path / "a")
            client.get("run", 404, run="a/b")


@pytest.mark.slow
def test_runs_in_an_object_store(s3):
    url = s3.url("runs")
    record(f"{url}/a/b", storage_options=s3.storage_options)
    with serve(url, s3.storage_options) as client:
        assert [run["id"] for run in client.get("runs")["runs"]] == ["a/b"]
        assert len(unpack(client.get("heatmap", run="a/b", kind="grad", stat="norm")["hi"])) == 20


def test_what_cannot_start_says_why(site, tmp_path):
    root = site[0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for place, words in (
            (root, f"Port {port} is in use"),
            # These two get as far as the port, since runs may yet appear in them.
            (tmp_path, "is in use"),
            (tmp_path / "none", "is in use"),
            (root / "good" / "run.json", "is a file"),
            (root / "broken", "is damaged"),
        ):
            result = CliRunner().invoke(app, ["ui", str(place), "--port", port])
            assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.slow
def test_the_command_serves_the_usual_folder_and_stops_on_ctrl_c(tmp_path):
    record(tmp_path / "layerscope-runs" / "a")
    record(tmp_path / "elsewhere")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    process = subprocess.Popen(
        [sys.executable, "-m", "layerscope", "ui", "--port", "0"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        client = Client(re.search(r"http://127\.0\.0\.1:\d+/", process.stderr.readline())[0])
        assert [run["id"] for run in client.get("runs")["runs"]] == ["a"]
        client.get("heatmap", run="a", kind="grad", stat="norm")
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)
    finally:
        process.kill()
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_a_verdict_does_not_outlive_the_state_of_its_run(tmp_path):
    def listed(**options):
        return next(run for run in client.get("runs", **options)["runs"] if run["id"] == "live")

    def diagnosed():
        deadline = time.monotonic() + 60
        while not (row := listed(findings=1))["verdict"]:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return row["status"], row["finding"]

    record(tmp_path / "older")
    writer = sweep.record(tmp_path / "live", status=None)
    with serve(tmp_path) as client:
        assert listed()["verdict"] is None
        assert diagnosed() == ("running", None)
        writer.close("failed", "ValueError")
        assert diagnosed() == ("failed", "crashed")
