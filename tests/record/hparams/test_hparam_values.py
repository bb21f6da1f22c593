"""Which values become hyperparameters, and how they are stored."""

import argparse
import dataclasses
import enum
import json
import math
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest
import torch

import layerscope
from layerscope._record.hparams.values import shareable
from layerscope._record.options import parse_options
from layerscope._store.manifest import Job
from tests.store.synthetic import new_writer
from tests.support.paths import FIXTURES


class Size(enum.Enum):
    SMALL = 1
    LARGE = "large"


def given(hparams):
    return parse_options(None, {"hparams": hparams}).hparams


def test_given_values_become_flat_and_plain():
    found = given(
        argparse.Namespace(
            data={"name": "c4", "folder": Path("data"), "limit": None},
            betas=(0.9, np.float32(0.99)),
            layers=np.array([4, 8]),
            rate=torch.tensor(1e-3),
            on=np.True_,
            sizes=[Size.SMALL, Size.LARGE],
            kind=torch.nn.ReLU,
            dtype=torch.bfloat16,
        )
    )
    expected = {"data.name": "c4", "data.folder": "data", "data.limit": None, "betas.0": 0.9}
    expected |= {"betas.1": 0.99, "layers.0": 4, "layers.1": 8, "rate": 1e-3, "on": True}
    expected |= {"sizes.0": "SMALL", "sizes.1": "large", "kind": "ReLU", "dtype": "torch.bfloat16"}
    assert json.dumps(found) == json.dumps(expected)


def circular():
    loop = {}
    loop["again"] = loop
    return loop


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        (["hunter2"], "should be a dict"),
        (True, "should be a dict"),
        ({"a": {"b": object()}, "key": "hunter2"}, "'a.b' is of the type object"),
        ({"a": torch.ones(3)}, "'a' is of the type Tensor"),
        ({"a": 10**30}, "fits in 64 bits"),
        ({"a.b": 1, "a": {"b": 2}}, "'a.b' is given twice"),
        ({"a": "hunter2" * 200}, "longer than 1,000"),
        ({"a": range(10**9)}, "more than 1,000 values"),
        ({"": 1}, "1 to 200 characters"),
        (circular(), "nested more than"),
    ],
)
def test_a_bad_value_is_refused_before_a_run_exists(path, hparams, message):
    with pytest.raises(layerscope.LayerscopeError, match=message) as caught:
        layerscope.watch(torch.nn.Linear(1, 1), path=path, hparams=hparams)
    assert "hunter2" not in str(caught.value)
    assert not path.exists()


def test_a_config_file_gives_numbers(tmp_path):
    (file := tmp_path / "c.yaml").write_text("hparams: {lr: 1e-3, net: {wide: yes}, id: 007}")
    assert parse_options(file, {}).hparams == {"lr": 0.001, "net.wide": True, "id": "007"}
    file.write_text("hparams: false")
    assert parse_options(file, {}).hparams is False


def test_no_number_under_a_secrets_name_is_found():
    secret = ["pin", "PIN", "userPin", "db_password", "dbpassword", "token", "hf_token", "key"]
    secret += ["api_key", "apiKey", "api-key", "wandb_key", "access_token_2", "otp", "secrets"]
    plain = ["max_tokens", "pad_token_id", "token_dropout", "num_key_value_heads", "d_key"]
    plain += ["mapping_layers", "experts_per_token", "tokenizer_size", "passes", "warmup"]
    values = dict.fromkeys(secret + plain, 1234) | {"auth": {"user": 5}, "pin_memory": True}
    assert list(shareable(values)) == [*plain, "pin_memory"]


def test_of_text_only_choices_are_found():
    class Net(pydantic.BaseModel):
        norm: Literal["rms", "layer"] = "rms"
        title: str = "mine"

    @dataclasses.dataclass(slots=True)
    class Config:
        net: Net
        act: Literal["relu", "gelu"] | None = "gelu"
        later: "Literal['a', 'b']" = "b"
        broken: Literal["a"] = "free text"
        folder: Literal["/home/me"] = "/home/me"
        size: Size = Size.LARGE
        name: str = "relu"

    expected = {"net.norm": "rms", "act": "gelu", "later": "b", "size": "large"}
    assert shareable(Config(Net())) == expected


def test_data_is_not_found():
    values = {"weights": [0.5] * 17, "label2id": {"cat": 0}, "by": {"/home/me": 1, "a b": 2}}
    values |= {"vocabulary": {f"w{i}": i for i in range(300)}, "x": torch.ones(2), "_own": 1}
    assert shareable(values | {"loop": circular(), "none": None}) == {}


def test_attempts_and_ranks(path):
    for rank in (1, 0):
        writer = new_writer(path, job=Job(rank, 2, "job"))
        writer.set_hparams({"note": "first", "lr": 1.0}, {"lr": 2.0, "seed": rank})
        writer.close()
    writer = new_writer(path, resume=True)
    writer.set_hparams({"a": math.nan, "b": "nan"}, {"lr": 3.0, "b": 1, "c": -math.inf})
    writer.close()
    assert layerscope.open_run(path, attempt=0).hparams == {"note": "first", "lr": 1.0, "seed": 0}
    expected = {"a": math.nan, "b": "nan", "lr": 3.0, "c": -math.inf, "note": "first"}
    assert repr(layerscope.open_run(path).hparams) == repr(expected)
    file = path / "hparams" / "a001-r00000.json"
    json.loads(file.read_text(), parse_constant=pytest.fail)

    file.write_text("[")
    with pytest.warns(layerscope.LayerscopeWarning, match="a001-r00000.json"):
        assert layerscope.open_run(path).hparams == {"note": "first", "lr": 1.0}


def test_stored_runs():
    assert layerscope.open_run(FIXTURES / "format-1" / "zarr").hparams == {}
    found = layerscope.open_run(FIXTURES / "format-2" / "tuned").hparams
    expected = {"data.name": "digits", "clip": math.inf, "note": None, "optimizer": "SGD", "lr": 1}
    assert expected.items() <= found.items()
