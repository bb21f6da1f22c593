import logging
import math
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch  # noqa: F401  For the marker.

import layerscope
from layerscope import Finding
from layerscope._record import live
from layerscope._record.alerts import webhook as webhooks
from layerscope._record.alerts.dispatch import Alert, Dispatcher
from layerscope._record.boundary import QuietBoundary
from layerscope._record.options import parse_options
from tests.record.alerts.training import Training
from tests.support.webhooks import SECRET, wait_until, webhook


def finding(kind="dead_units", severity="warning", message="Seen.", **more):
    return Finding(kind=kind, severity=severity, message=message, **more)


def kinds(findings):
    return [each.kind for each in findings]


def post(url, sent):
    receiver = webhooks.Webhook(parse_options(None, {"webhook": url}).webhook)
    receiver.send(Alert(sent, "/home/someone/runs/a", 7))


def test_a_finding_that_drifts_goes_out_once_and_a_nan_is_never_swallowed():
    publish = Dispatcher([], QuietBoundary(), "a", int).publish
    stall, nan = finding("no_gradient"), finding("non_finite", "error")
    assert kinds(publish([finding(layer="a", step=3, consequences=(stall,))])) == ["dead_units"]
    assert publish([finding(layer="b", step=2, message="More."), stall]) == []
    assert publish([finding("overfitting", "info")]) == []
    assert kinds(publish([finding("non_finite", "warning")])) == ["non_finite"]
    assert publish([finding(severity="error", consequences=(stall, nan))]) == [nan]
    assert publish([nan]) == []


def test_a_nan_goes_to_every_receiver_once_while_training_and_the_url_is_kept_nowhere(
    path, capsys, monkeypatch
):
    training, seen = Training(), []
    with webhook() as server:
        monkeypatch.setenv("HOOK", server.url)
        config = {"webhook": "$HOOK", "quiet": True}
        with layerscope.watch(
            *training.parts, path=path, config=config, on_finding=seen.append
        ) as rec:
            training.run(rec, 5)
            training.run(rec, 2, factor=math.nan)
            wait_until(lambda: seen and server.posts)
            training.run(rec, 5)
            assert SECRET not in repr(rec._session.options) + repr(rec)
    assert kinds(seen) == server.kinds() == ["non_finite"]
    assert server.posts[0]["step"] == 5 and "non_finite" in server.posts[0]["text"]
    assert capsys.readouterr() == ("", "")
    stored = b"".join(file.read_bytes() for file in Path(path).rglob("*") if file.is_file())
    assert SECRET.encode() not in stored and b"127.0.0.1" not in stored


def test_a_logged_nan_waits_for_neither_the_flush_nor_a_slow_diagnosis(path, monkeypatch):
    release, seen, training = threading.Event(), [], Training()
    monkeypatch.setattr(live, "diagnose_run", lambda *_, **__: release.wait(60) and [])
    monkeypatch.setattr(live, "_NAN_SECONDS", 0.01)
    options = {"flush_seconds": 3600, "on_finding": seen.append, "quiet": True}
    with layerscope.watch(*training.parts, path=path, **options) as rec:
        training.run(rec, 3)
        training.run(rec, 1, logged=math.nan)
        wait_until(lambda: seen, 30)
        release.set()
    assert [(each.kind, each.step) for each in seen] == [("non_finite", 3)]


@pytest.mark.parametrize("on_device", ["0", "1"])
def test_a_nan_that_is_in_no_logged_loss_does_not_wait_for_the_flush(path, monkeypatch, on_device):
    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", on_device)
    seen, training = [], Training()
    unlogged = SimpleNamespace(log=lambda **_: None)
    options = {"flush_seconds": 3600, "budget": None, "on_finding": seen.append, "quiet": True}
    with layerscope.watch(*training.parts, path=path, **options):
        training.run(unlogged, 3)
        training.run(unlogged, 2, factor=math.nan)
        wait_until(lambda: seen)
    assert [(each.kind, each.step) for each in seen] == [("non_finite", 3)]


def test_a_skipped_nan_is_no_error_and_stops_nothing(path):
    training, seen = Training(), []
    options = {"on_non_finite": "skip", "stop_on": "error", "on_finding": seen.append}
    with layerscope.watch(*training.parts, path=path, quiet=True, **options) as rec:
        for factor in (1.0, math.nan, 1.0):
            training.run(rec, 1 if math.isnan(factor) else 5, factor)
            rec.flush()
    assert "error" not in [each.severity for each in seen]


def test_what_shows_only_at_close_is_sent_and_not_again_after_a_resume(path):
    training, seen = Training(), []
    options = {"path": path, "resume": True, "on_finding": seen.append, "quiet": True}
    with pytest.raises(KeyError), layerscope.watch(*training.parts, **options) as rec:
        training.run(rec, 20, clear=False)
        raise KeyError
    assert {"gradient_not_cleared", "crashed"} <= set(kinds(seen))
    seen.clear()
    with layerscope.watch(*training.parts, **options) as rec:
        training.run(rec, 2, clear=False)
        training.run(rec, 1, logged=math.nan)
    assert kinds(seen) == ["non_finite"]
    with layerscope.watch(*training.parts, **options) as rec:
        training.run(rec, 2, logged=math.nan)
    assert kinds(seen) == ["non_finite"]


def test_receivers_that_hang_or_fail_hold_up_nothing(path, monkeypatch):
    monkeypatch.setattr(live, "CLOSE_SECONDS", 0.05)
    training, failed = Training(), threading.Event()

    def fail(_):
        failed.set()
        raise ValueError

    with webhook() as server, pytest.warns(layerscope.LayerscopeWarning) as warned:
        server.answers.clear()
        options = {"webhook": server.url, "on_finding": fail, "quiet": True}
        with layerscope.watch(*training.parts, path=path, **options) as rec:
            training.run(rec, 1, math.nan)
            wait_until(lambda: server.posts and failed.is_set())
            training.run(rec, 3)
    assert len(layerscope.open_run(path).steps()) == 4
    assert "on_finding" in (text := " ".join(str(w.message) for w in warned)) and SECRET not in text


@pytest.mark.parametrize("to_stderr", [False, True])
def test_a_finding_is_logged_and_is_on_stderr_once(path, capsys, caplog, monkeypatch, to_stderr):
    monkeypatch.setattr(live, "_NAN_SECONDS", 60)
    training, handlers = Training(), [logging.StreamHandler(sys.stderr)] * to_stderr
    monkeypatch.setattr(logging.root, "handlers", logging.root.handlers + handlers)
    with layerscope.watch(*training.parts, path=path) as rec:
        training.run(rec, 2, math.nan)
        rec.flush()
        wait_until(lambda: caplog.records)
    [record] = [each for each in caplog.records if each.name == "layerscope"]
    assert (record.levelno, record.finding.kind) == (logging.ERROR, "non_finite")
    assert capsys.readouterr().err.count(record.finding.message) == 1


def test_checks_stay_frequent_while_alerts_are_awaited():
    day = 86400
    assert live.pause_after(0.5, day, True) <= 60 and live.pause_after(300, day, True) <= 600


def test_the_message_fits_slack_and_discord_and_names_stay_text():
    name = "<!channel> <@U1> @everyone ``` *x* &"
    with webhook(429, 503) as server:
        post(server.url, finding(layer=name, message="😀" * 5000, evidence={"x": math.nan}))
    assert len(server.posts) == 3 and "urllib" not in server.headers[0]["User-Agent"]
    body = server.posts[-1]
    assert (body["kind"], body["layer"], body["run"]) == ("dead_units", name, "a")
    assert "<" not in body["text"] and "&lt;!channel&gt;" in body["text"] and not body["mrkdwn"]
    assert "@everyone" not in body["text"] + body["content"]
    assert body["allowed_mentions"] == {"parse": []} and body["content"].count("```") == 2
    assert len(body["content"].encode("utf-16-le")) <= 2 * 2000
    assert "someone" not in str(body)


def test_failures_are_retried_boundedly_and_never_quote_the_url(monkeypatch):
    monkeypatch.setattr(webhooks, "_FIRST_PAUSE_SECONDS", 0.001)
    for status, tries in ((404, 1), (302, 1), (500, 4)):
        with (
            webhook(*[status] * 9) as server,
            pytest.raises(layerscope.LayerscopeError, match=f"status {status}$"),
        ):
            post(server.url, finding())
        assert len(server.posts) == tries
    with socket.socket() as bound, pytest.raises(layerscope.LayerscopeError) as refused:
        bound.bind(("127.0.0.1", 0))
        post(f"http://127.0.0.1:{bound.getsockname()[1]}/{SECRET}", finding())
    assert str(refused.value) == "it cannot be reached (ConnectionRefusedError)"
    assert refused.value.__context__ is None


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("webhook", f"ftp://127.0.0.1/{SECRET}", "http"),
        ("webhook", f"http://127.0.0.1:{SECRET}", "http"),
        ("webhook", "$LAYERSCOPE_NOT_SET", "LAYERSCOPE_NOT_SET is not set"),
        ("on_finding", 3, "callable"),
        ("on_finding", "os:no_such", "module:function"),
        ("stop_on", ["error", "non_finit"], "Did you mean 'non_finite'"),
        ("stop_on", "hang", "never stops"),
        ("stop_on", "interrupted", "never stops"),
    ],
)
def test_bad_options_are_refused(option, value, words):
    with pytest.raises(layerscope.LayerscopeError, match=words) as refused:
        layerscope.watch(*Training().parts, **{option: value})
    assert SECRET not in str(refused.value)
