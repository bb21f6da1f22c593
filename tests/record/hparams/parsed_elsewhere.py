"""Tests of parsers that keep process-wide state. They run in a process of their own."""

import sys

import hydra
import pytest
import torch
from absl import flags
from omegaconf import OmegaConf

import layerscope
from layerscope._cli.run import run
from layerscope._cli.script import Launch

pytestmark = pytest.mark.filterwarnings("error::layerscope.LayerscopeWarning")


def watched(path, **options):
    layerscope.watch(torch.nn.Linear(1, 1), path=path, quiet=True, **options).close()
    return layerscope.open_run(path).hparams


def test_hydra(tmp_path, monkeypatch):
    calls, runs = [], {}
    OmegaConf.register_new_resolver("count", lambda: calls.append(1) or 7)
    (tmp_path / "net").mkdir()
    (tmp_path / "net" / "wide.yaml").write_text("width: 8\nout: ${.width}\nrate: ${drop}")
    (tmp_path / "main.yaml").write_text(
        "defaults: [{net: wide}, _self_]\ndrop: 0.1\nname: mine\nlater: ???\nloop: ${loop}\n"
        "code: ${oc.decode:${oc.env:CODE}}\nn: ${count:}\nm: ${n}\ndb: {password: 1234}"
    )
    monkeypatch.setenv("CODE", "4321")
    monkeypatch.setattr(sys, "argv", ["a", "drop=0.2", f"hydra.run.dir={tmp_path}/out"])

    @hydra.main(str(tmp_path), "main", version_base=None)
    def main(cfg):
        runs["found"] = watched(tmp_path / "a")
        runs["given"] = watched(tmp_path / "b", hparams=cfg)
        runs["part"] = watched(tmp_path / "c", hparams=cfg.net)

    layerscope.track(path=tmp_path / "unused", quiet=True)(main)()
    others = ("git_", "seed", "depth", "act")
    found = {name: x for name, x in runs["found"].items() if not name.startswith(others)}
    assert found == {"net": "wide", "net.width": 8, "net.out": 8, "net.rate": 0.2, "drop": 0.2}
    assert (runs["given"]["name"], runs["given"]["n"]) == ("mine", "${count:}")
    assert runs["part"]["rate"] == 0.2
    assert not calls


def test_abseil(tmp_path):
    flags.DEFINE_integer("depth", 2, "")
    flags.DEFINE_enum("act", "relu", ["relu", "gelu"], "")
    flags.DEFINE_string("title", "mine", "")
    import absl.logging  # noqa: F401

    flags.FLAGS(["a", "--depth=3"])
    found = watched(tmp_path / "a")
    assert (found["depth"], found["act"]) == (3, "relu")
    assert not {"title", "verbosity"} & found.keys()


def test_layerscope_run(tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(
        "import argparse, torch\n"
        "parser = argparse.ArgumentParser(); parser.add_argument('--width', type=int)\n"
        "model = torch.nn.Linear(parser.parse_args().width, 1)\n"
        "model(torch.ones(1, 3)).sum().backward()"
    )
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    with pytest.raises(Launch) as launch:
        run([str(script), "--width", "3"], path=str(tmp_path / "a"), hparam=["n=1e3", "data=c4"])
    launch.value.run()
    found = layerscope.open_run(tmp_path / "a").hparams
    assert {"n": 1000, "data": "c4", "width": 3}.items() <= found.items()
