import io
import os
import pdb
import shutil
import threading

import pytest
import torch
from torch import nn

import layerscope
from layerscope._record.alerts import hangs, stacks
from tests.record.alerts.training import Training
from tests.support.webhooks import wait_until


@pytest.fixture
def start(path, monkeypatch):
    """Return a training after some steps, from when on a hang takes a fraction of a second."""
    training, seen = Training(), []
    options = {"on_finding": seen.append, "stop_on": "warning", "quiet": True}
    # However slow the machine, no ordinary phase counts: only one in `stall` or `outlast` does.
    inside = threading.Event()
    find = stacks.stack_in
    monkeypatch.setattr(stacks, "stack_in", lambda phase: find(phase) if inside.is_set() else None)
    monkeypatch.setattr(hangs, "HANG_SECONDS", 0.12)
    with layerscope.watch(*training.parts, path=path, **options) as rec:
        training.run(rec, 3)
        training.rec, training.seen, training.inside = rec, seen, inside
        yield training


def hangs_in(path):
    return [finding for finding in layerscope.diagnose(path) if finding.kind == "hang"]


@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_a_hang_is_sent_and_stored_with_its_place_and_stops_nothing(start, path, phase):
    released = threading.Event()

    def stall(*_):
        start.inside.set()
        released.wait(60)
        start.inside.clear()

    class Stuck(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, gradient: stall() or gradient * 2)

    def look():
        try:
            wait_until(lambda: start.seen and hangs_in(path))
            # What a kill -9 would leave.
            shutil.copytree(path, f"{path}-killed", ignore=shutil.ignore_patterns(".*"))
        finally:
            released.set()

    if phase == "optimizer":
        undo = start.optimizer.register_step_pre_hook(stall).remove
    else:
        start.model[1].forward = Stuck.apply if phase == "backward" else lambda x: stall() or x
        undo = lambda: delattr(start.model[1], "forward")  # noqa: E731
    (looker := threading.Thread(target=look)).start()
    start.run(start.rec, 1)
    looker.join()
    undo()
    start.run(start.rec, 2)
    start.rec.close()

    line = f"{os.path.basename(__file__)}:{stall.__code__.co_firstlineno + 2}"
    [sent], [killed], [over] = start.seen, hangs_in(f"{path}-killed"), hangs_in(path)
    for found in (sent, killed, over):
        assert (found.step, found.layer) == (3, None if phase == "optimizer" else "1")
        assert (found.evidence["phase"], found.evidence["rank"]) == (phase, 0)
        assert found.evidence["source"].endswith(line) and found.evidence["source"][0] != "/"
    assert (sent.severity, killed.severity, over.severity) == ("error", "error", "warning")
    assert "then went on" in over.message


def outlast(training):
    """Return once the watchdog has looked for three times as long as a hang takes."""
    watchdog, looks = training.rec._session._watchdog, []
    look = watchdog._try_look
    watchdog._try_look = lambda seconds: looks.append(look(seconds))
    training.inside.set()
    wait_until(lambda: len(looks) > 3 * hangs._TICKS)
    training.inside.clear()
    watchdog._try_look = look


def validating(training):
    training.model[1].forward = lambda x: outlast(training) or x
    with torch.no_grad():
        training.model.eval()(torch.ones(2, 4))


def idle_after_a_failed_pass(training):
    training.model[1].forward = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError):
        training.run(training.rec, 1)
    outlast(training)


def loading_between_micro_batches(training):
    training.model(torch.ones(2, 4)).sum().backward()
    outlast(training)


def at_a_prompt(training):
    class Keyboard(io.StringIO):
        def readline(self):
            return outlast(training) or "\n"

    prompt = pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO())
    prompt.emptyline, prompt.curframe = lambda: True, None
    training.model[1].forward = lambda x: prompt.cmdloop() or x
    training.run(training.rec, 1)


def saving(training):
    class Slow:
        def __reduce__(self):
            return outlast(training) or (int, ())

    training.model[1].forward = lambda x: torch.save(Slow(), io.BytesIO()) or x
    training.run(training.rec, 1)


def compiling(training):
    compiled = torch.compile(nn.functional.tanh, backend=lambda g, _: outlast(training) or g)
    training.model[1].forward = lambda x: compiled(x)
    training.run(training.rec, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wait",
    [
        validating,
        idle_after_a_failed_pass,
        loading_between_micro_batches,
        at_a_prompt,
        saving,
        compiling,
    ],
)
def test_other_waits_are_no_hangs(start, path, wait):
    wait(start)
    start.rec.close()
    assert hangs_in(path) == []


@pytest.mark.slow
def test_a_phase_that_is_always_slow_is_no_hang(path, monkeypatch):
    monkeypatch.setattr(hangs, "HANG_SECONDS", 0.06)
    monkeypatch.setattr(hangs, "_FIRST_STEP_FACTOR", 10**6)
    monkeypatch.setattr(hangs, "_TIMES_USUAL", 10**6)
    training = Training()
    training.inside = threading.Event()
    training.model[1].forward = lambda x: outlast(training) or x
    with layerscope.watch(*training.parts, path=path, quiet=True) as training.rec:
        training.run(training.rec, 3)
    assert hangs_in(path) == []
