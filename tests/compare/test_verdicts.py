import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerscope import LayerscopeError, compare
from layerscope._compare.tensors.engine import passing_tolerance

BF16 = ml_dtypes.bfloat16
EIGHT_BITS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz]


def passes(target, reference, **options):
    return compare({"x": target}, {"x": reference}, **options).passed


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, *EIGHT_BITS])
@pytest.mark.parametrize("size", [1, 7, 40_000])
def test_a_correctly_rounded_cast_passes_either_way_round(dtype, size):
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    exact = {str(scale): normal(size) * scale for scale in (30, 1, 0.02, 3 * tiny, tiny / 100)}
    cast = {name: values.astype(dtype) for name, values in exact.items()}
    assert compare(cast, exact) and compare(exact, cast)


def test_float16_against_bfloat16_allows_for_the_limits_of_each():
    for scale in (1, 1e-6, 1e-9):
        values = normal(50_000) * scale
        assert passes(values.astype(np.float16), values.astype(BF16))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_noise_that_builds_up_over_layers_passes(dtype):
    exact = rounded = normal(200, 256)
    for layer in range(12):
        weight = normal(256, 256, seed=layer + 1) / 16
        exact = exact + np.tanh(exact @ weight)
        step = rounded.astype(dtype).astype(np.float32) @ weight.astype(dtype).astype(np.float32)
        rounded = rounded.astype(dtype) + np.tanh(step).astype(dtype)
    assert passes(rounded, exact)


def test_noise_in_the_few_filled_rows_of_a_sparse_gradient_passes():
    exact, noisy = np.zeros((2, 5000, 512))
    exact[::1000] = normal(5, 512)
    noisy[::1000] = exact[::1000] + 0.01 * normal(5, 512, seed=1)
    assert passes(noisy.astype(BF16), exact)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BF16, *EIGHT_BITS])
@pytest.mark.parametrize("wrong", [0, -1.5, 5])
def test_one_wrong_element_in_a_million_fails(dtype, wrong):
    exact = normal(1000, 1000)
    exact[700, 3] = 1.5
    cast = exact.astype(dtype)
    cast[700, 3] = wrong
    result = compare({"x": cast}, {"x": exact})
    assert not result and "[700, 3]" in result.first_divergence.reason


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1.01), ("f4", 1.0001), ("f2", 1.02), (BF16, 1.1)]
)
@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_a_wrong_scale_fails(dtype, scale, size):
    values = normal(1000) * size
    assert not passes((values * scale).astype(dtype), values)


@pytest.mark.parametrize("size", [30, 300])
@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_hides_no_error_in_the_other_scores(size, fill):
    def masked(scores):
        return np.where(np.tri(size, dtype=bool), scores, fill).astype(np.float32)

    scores = normal(size, size)
    assert passes(masked(scores + 1e-6 * normal(size, size, seed=1)), masked(scores))
    assert not passes(masked(scores * 1.01), masked(scores))


def test_integers_and_bools_must_be_equal_unless_a_tolerance_is_given():
    big = np.full(50_000, 2**62)
    other = big.copy()
    other[-1] += 1
    assert not passes(other, big) and not passes(other, big.astype(float))
    assert passes(other, big, atol=1) and passes(big, big.astype(np.uint64))
    assert not passes(np.arange(50_000) > 0, np.ones(50_000, bool))


@pytest.mark.parametrize("options", [{}, {"tolerance": (-1, -100)}, {"atol": np.inf}])
def test_no_tolerance_excuses_a_nan_or_infinity(options):
    assert passes([1, np.nan, -np.inf], [1, np.nan, -np.inf], **options)
    assert not passes([1, np.nan], [1.0, 2], **options)
    assert not passes([1, np.inf], [1, -np.inf], **options)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(-15, 3), st.sampled_from([1, -1]))
def test_the_suggested_tolerances_pass(seed, power, sign):
    reference = {name: normal(20, seed=seed + name) for name in range(2)}
    target = {name: sign * r + 10**power * normal(20, seed=1001) for name, r in reference.items()}
    table = compare(target, reference).table
    assert compare(target, reference, tolerance=passing_tolerance(table))
    assert compare(target, reference, atol=table.passing_atol.max())
    assert not compare(target, reference, atol=table.passing_atol.max() * 0.89)


@pytest.mark.parametrize("size", [50, 50_000])
def test_atol_and_rtol_agree_with_allclose(size):
    reference = normal(size)
    target = reference * 1.01 + 1e-3 * normal(size, seed=1)
    for atol in (0, 1e-3, 1e-2, 1e-1):
        for rtol in (0, 5e-3, 2e-2, 1e3):
            expected = np.allclose(target, reference, atol=atol, rtol=rtol)
            assert passes(target, reference, atol=atol, rtol=rtol) == expected


def test_both_similarities_must_hold():
    target, reference = np.array([2.0, 3, 4, 5]), np.array([1.0, 2, 3, 4])
    assert passes(target, reference, tolerance="0.99, 0.68")
    assert not passes(target, reference, tolerance=(0.99, 0.69))
    assert not passes(target, reference, tolerance=(0.994, 0.68))
    assert passes(reference / 7, reference / 7, tolerance=(1, 1))


@pytest.mark.parametrize(
    "options",
    [{"tolerance": bad} for bad in (1e-5, "0.99", "a,b", (2, 0), "nan,0", (1, 1, 1))]
    + [{"atol": -1}, {"rtol": np.nan}, {"worst": 10**9}, {"rename": 3}, {"names": 3}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(LayerscopeError):
        passes([1.0], [1.0], **options)


@pytest.mark.parametrize("dtype", [*EIGHT_BITS, ml_dtypes.float4_e2m1fn])
def test_one_step_of_a_narrow_format_fails(dtype):
    original = np.full(1000, 3, dtype)
    original[7] = 0.5
    changed = original.copy()
    changed.view(np.uint8)[7] += 1
    assert not passes(changed, original)
    assert not passes(changed, original.astype("f4"))
    exact = np.random.default_rng(0).uniform(1, 4, 1000)
    assert passes((exact * (1 + 1e-3 * normal(1000))).astype(dtype), exact)
