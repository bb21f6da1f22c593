"""The precision report, against real casts."""

import ml_dtypes
import numpy as np
import pytest
import torch

import layerscope

FORMATS = ["float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


def record(path, batches):
    model = torch.nn.Identity()
    with layerscope.watch(model, path=path) as rec:
        for batch in batches:
            model(torch.from_numpy(batch))
            rec.step()
    return layerscope.open_run(path)


def cast(values, name):
    dtype = getattr(ml_dtypes, name, name)
    values = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype).astype(np.float32)
    normal = float(ml_dtypes.finfo(dtype).smallest_normal)
    return {
        "underflow": np.mean((values != 0) & (narrow == 0)),
        "subnormal": np.mean((narrow != 0) & (np.abs(values) < normal)),
        "overflow": np.mean(~np.isfinite(narrow)),
    }


def wide(rng, size):
    return (rng.choice([-1, 0, 1], size) * 2 ** rng.uniform(-32, 20, size)).astype(np.float32)


@pytest.mark.parametrize("scale", [1, 2.0**10, 2.0**-3, 1000, 0.3])
def test_shares_are_within_the_stated_error(tmp_path, scale):
    rng = np.random.default_rng(0)
    batches = [wide(rng, size) for size in (2000, 10, 700)]
    batches[1][:3] = np.nan, np.inf, -np.inf
    report = record(tmp_path / "run", batches).precision("input", scale=scale)
    assert report["format"].tolist() == FORMATS
    for row in report.to_dict("records"):
        assert (row["count"], row["sampled"]) == (2707, False)
        assert row["error"] < 0.03
        for share, real in cast(np.concatenate(batches) * np.float32(scale), row["format"]).items():
            exact = share != "overflow" and np.log2(scale).is_integer()
            assert row[share] == pytest.approx(real, abs=1e-12 + (0 if exact else row["error"]))


def test_overflow_begins_at_the_very_value_that_a_cast_loses(tmp_path):
    ties = np.array([248, 464, 61440, 65520], np.float32)
    values = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    batches = [np.full(4, value) for value in (*values, *-values)]
    run = record(tmp_path / "run", batches)
    for step, batch in enumerate(batches):
        found = run.precision("input", steps=step)["overflow"].tolist()
        assert found == [cast(batch, name)["overflow"] for name in FORMATS], batch


def test_one_overflow_shows_though_the_sample_missed_it(tmp_path):
    batches = np.random.default_rng(0).normal(size=(3, 100_000)).astype(np.float32)
    batches[1, 12_345] = -70_000
    run = record(tmp_path / "run", batches)
    assert run.histogram("[0]", kind="input", step=1).edges[0] > -10
    for row in run.precision("input").to_dict("records"):
        assert (row["first_overflow_step"], row["abs_max"], row["sampled"]) == (1, 70_000, True)
        assert row["overflow"] == pytest.approx(1 / 300_000)
        real = cast(batches.ravel(), row["format"])
        assert row["subnormal"] == pytest.approx(real["subnormal"], abs=0.01)


def test_tensors_stay_apart_over_many_rows(tmp_path):
    model = torch.nn.Identity()
    model.forward = lambda *inputs: None
    inputs = [torch.tensor([1e-12] * index + [1.0] * (100 - index)) for index in range(100)]
    with layerscope.watch(model, path=tmp_path / "run") as rec:
        for _ in range(45):
            model(*inputs)
            rec.step()
    run = layerscope.open_run(rec.path)
    report = run.precision().query("format == 'float16'").set_index("name")
    assert report["underflow"].to_dict() == pytest.approx({f"[{i}]": i / 100 for i in range(100)})
    assert set(report["count"]) == {4500}
    assert set(run.precision(name="[9?]")["name"]) == {f"[{i}]" for i in range(90, 100)}


def test_integers_are_left_out_and_no_finite_value_is_not_zero(tmp_path):
    empty = record(tmp_path / "a", [np.arange(5)]).precision()
    spoiled = record(tmp_path / "b", [np.full(3, np.nan, np.float32)]).precision("input")
    assert empty.empty
    assert list(empty) == list(spoiled)
    assert len(spoiled) == len(FORMATS)
    assert spoiled[["underflow", "overflow", "abs_max"]].isna().all(axis=None)


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan, "2", None, True])
def test_a_bad_scale_is_refused(tmp_path, scale):
    with pytest.raises(layerscope.LayerscopeError, match="scale must be"):
        record(tmp_path / "run", []).precision(scale=scale)
