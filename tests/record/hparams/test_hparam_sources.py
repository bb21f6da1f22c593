"""What a PyTorch run finds out by itself."""

import argparse
import dataclasses
import enum
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import click
import pytest
import torch
import typer
from torch.optim import lr_scheduler

import layerscope
from layerscope._cli import main
from tests.support.child_tests import run_tests_with

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")
LIGHT = {"quiet": True, "records": (), "kinds": "grad"}


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()


def train(lr=0.1):
    model = torch.nn.Linear(2, 1)
    step(model, torch.optim.SGD(model.parameters(), lr, weight_decay=0.5))


def watched(path, **options):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5)
    with layerscope.watch(model, optimizer, path=path, **LIGHT, **options):
        step(model, optimizer)
    return layerscope.open_run(path).hparams


def tracked(path, function):
    layerscope.track(path=path, **LIGHT)(function)()
    return layerscope.open_run(path).hparams


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("-a", "--arch-name", choices=["mlp", "cnn"])
    parser.add_argument("--name", default="cnn")
    parser.add_argument("--pin", type=int, default=4321)
    fit = parser.add_subparsers(dest="command").add_parser("fit")
    fit.add_argument("--dropout", type=float)
    return parser.parse_known_args(["-a", "cnn", "fit", "--dropout", "0.3", "--other"])[0]


def assert_parsed(found):
    assert {"arch_name": "cnn", "command": "fit", "dropout": 0.3}.items() <= found.items()
    assert not {"name", "pin"} & found.keys()


def test_arguments_that_were_parsed_before_watch(path):
    args = parse()
    args.doubled = 2 * args.dropout
    gc.collect()
    assert_parsed(found := watched(path))
    assert found["doubled"] == 0.6


def test_arguments_that_a_tracked_function_does_not_keep(path, tmp_path):
    before = dict(vars(argparse.ArgumentParser))
    assert_parsed(tracked(path, lambda: train(parse().dropout)))
    assert dict(vars(argparse.ArgumentParser)) == before
    assert "dropout" not in watched(tmp_path / "next")


def test_clashes(path):
    @dataclasses.dataclass
    class TrainConfig:
        lr: float = 0.025
        weight_decay: float = 0.25
        width: int = 4
        seed: int = 0

    kept = TrainConfig()
    found = watched(path, hparams={"width": 8})
    assert (found["lr"], found["args.lr"], found["optimizer"]) == (0.1, kept.lr, "SGD")
    assert (found["weight_decay"], found["optimizer.weight_decay"]) == (0.25, 0.5)
    assert (found["width"], found["seed"]) == (8, 0)
    assert "random.seed" not in found


def test_only_a_chosen_seed_is_stored(tmp_path):
    torch.manual_seed(17)
    assert watched(tmp_path / "a")["seed"] == 17
    torch.manual_seed(2**50)
    assert "seed" not in watched(tmp_path / "b")


def test_false_stores_nothing(path):
    assert watched(path, hparams=False) == {}


def test_the_callers_variables_are_left_alone(tmp_path):
    class Proxy:
        def __getattribute__(self, name):
            pytest.fail(f"{name} was asked for")

    def saves_its_locals(width):
        saved = locals()
        watched(tmp_path / "b")
        return list(saved)

    config, large = Proxy(), torch.ones(3)
    alive = weakref.ref(large)
    watched(tmp_path / "a")
    del large, config
    assert alive() is None or sys.gettrace()
    assert "saved" not in saves_its_locals(3) or sys.gettrace()


SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda i: i / 100),
    "linear": lambda o: lr_scheduler.LinearLR(o, 0.01),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.02, total_steps=100),
}


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize("schedule", [*SCHEDULES, "by hand"])
def test_lr_is_the_peak_of_a_warm_up(path, schedule, is_tracked):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.5 if schedule == "one cycle" else 0.02)

    def loop():
        scheduler = SCHEDULES.get(schedule, lambda _: None)(optimizer)
        for number in range(3):
            if scheduler is None:
                optimizer.param_groups[0]["lr"] = 0.02 * number / 100
            step(model, optimizer)
            if scheduler:
                scheduler.step()

    if is_tracked:
        tracked(path, loop)
    else:
        with layerscope.watch(model, optimizer, path=path, **LIGHT):
            loop()
    found = layerscope.open_run(path).hparams
    assert (found["lr"], found["optimizer"], found["betas.1"]) == (0.02, "AdamW", 0.999)


def test_groups_and_several_optimizers(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    groups = [{"params": model[0].weight}, {"params": model[0].bias, "lr": 0.3}]
    other = torch.optim.Adam(model[1].parameters(), torch.tensor(0.01))
    layerscope.watch(model, [torch.optim.SGD(groups, 0.1), other], path=path, **LIGHT).close()
    found = layerscope.open_run(path).hparams
    assert {name: value for name, value in found.items() if "group" in name} == {"group2.lr": 0.3}
    assert (found["lr"], found["optimizer2"], found["optimizer2.lr"]) == (0.1, "Adam", 0.01)


def test_click_and_typer(tmp_path):
    @click.command()
    @click.option("--width", default=4)
    @click.option("--act", type=click.Choice(["relu", "gelu"]))
    @click.option("--name", default="mine")
    @click.option("--code", default=1234, hide_input=True)
    def command(**_):
        return watched(tmp_path / "click")

    Act = enum.Enum("Act", {"relu": "relu", "gelu": "gelu"})
    app = typer.Typer(add_completion=False)

    @app.command()
    def other(width: int = 4, act: Act = Act.relu, name: str = "mine"):
        return watched(tmp_path / "typer")

    for program in (command, app):
        found = program(["--act", "gelu"], standalone_mode=False)
        assert (found["width"], found["act"]) == (4, "gelu")
        assert not {"name", "code"} & found.keys()


@pytest.mark.slow
def test_hydra_abseil_and_the_command_line():
    run_tests_with("trackers", str(Path(__file__).with_name("parsed_elsewhere.py")))


def test_show_prints_the_first(path, capsys, monkeypatch):
    watched(path, hparams={"data": "[red]c4"} | {f"h{i}": i for i in range(100)})
    monkeypatch.setattr(sys, "argv", ["layerscope", "show", str(path)])
    with pytest.raises(SystemExit):
        main()
    shown = capsys.readouterr().out
    assert "data=[red]c4  h0=0" in shown
    assert "h99" not in shown


def test_git_runs_nothing_of_the_repositorys(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=home, text=True).strip()

    def state(name):
        found = watched(tmp_path / name)
        return found.get("git_commit"), found.get("git_dirty")

    (home := tmp_path / "code").mkdir()
    monkeypatch.setattr("layerscope._record.hparams.git._SECONDS", 120)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(home / "a.py"), raising=False)
    git("init", "-q")
    assert state("empty") == (None, None)
    (home / "a.py").write_text("1")
    (home / ".gitattributes").write_text("*.py filter=mark")
    git("add", ".")
    git("commit", "-qm", "first")
    git("pack-refs", "--all")
    git("worktree", "add", "-q", str(tmp_path / "tree"))
    commit, mark = git("rev-parse", "HEAD"), tmp_path / "mark"
    git("config", "filter.mark.clean", f"touch {mark}; cat")
    git("config", "filter.mark.required", "true")
    git("config", "core.fsmonitor", f"touch {mark}; false")
    os.utime(home / "a.py", (1, 1))
    assert state("clean") == (commit, False)
    (home / "a.py").write_text("2")
    assert state("dirty") == (commit, True)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "tree" / "a.py"))
    assert state("worktree") == (commit, False)
    assert not mark.exists()
    git("status")
    assert mark.exists()
    monkeypatch.setenv("PATH", "")
    assert state("no git") == (commit, None)
