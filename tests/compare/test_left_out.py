"""A pass says what it could not have seen."""

import re

import numpy as np
import pytest

import layerscope
from layerscope import compare

W = np.random.default_rng(0).choice([-0.5, 0.5], 400).astype(np.float32)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"atol": 0.01},
        {"atol": 0.01, "rtol": 0.1},
        {"tolerance": (0.999, 0.5)},
        {"tolerance": (0, 0.95)},
    ],
)
def test_the_stated_change_is_where_a_pass_ends(limits):
    def changed(amount):
        target = W.copy()
        target[7] += amount
        return compare({"w": target}, {"w": W}, **limits)

    stated = float(re.search(r"missed a change of up to about (\S+)", repr(changed(1e-6)))[1])
    assert changed(0.85 * stated).passed
    assert not changed(1.15 * stated).passed
    assert "missed" not in repr(changed(1.15 * stated))


def test_a_tolerance_larger_than_the_values_is_pointed_out():
    reference = {"small": W, "large": 10 * W}
    result = compare(reference | {"small": 0 * W}, reference, atol=1)
    assert result.passed
    assert result.notes[-1].endswith("larger than the typical values of 1 tensor: 'small'")
    assert "any size" in repr(compare(reference, reference, tolerance=(-1, -1)))


def test_tensors_with_nothing_to_compare():
    empty, blank = {"e": np.zeros((0, 3))}, {"n": np.full(2, np.nan)}
    assert repr(compare(empty, empty)).startswith("FAILED: nothing was compared")
    assert compare(empty | blank, empty | blank).notes == (
        "there are no elements in 'e'",
        "both sides have nothing but NaN in 'n'",
    )


def test_runs_with_a_weight_that_was_not_recorded(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 2)
    model.absent = torch.nn.Parameter(torch.ones(2, device="meta"), requires_grad=False)
    with layerscope.watch(model, path=tmp_path, snapshot_every=1):
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
    for side in (tmp_path, f"{tmp_path}@0"):
        result = compare(side, side)
        assert (result.passed, result.first_divergence.name) == (False, "absent")
        result = compare(side, side, exclude=["absent", "bias"], atol=0.25)
        assert result.passed
        assert "bias" not in set(result.table["name"])
        assert "missed a change of up to about 0.25" in repr(result)

    next((tmp_path / "stats").rglob("*.parquet")).write_bytes(b"damaged")
    with pytest.warns(layerscope.LayerscopeWarning):
        result = compare(tmp_path, tmp_path, exclude="absent")
    assert (result.passed, result.first_divergence.name) == (False, "(damaged files)")
