"""What a recorded step costs a GPU, as counted by the benchmark."""

import pytest

from benchmarks import launches

pytestmark = pytest.mark.slow


def test_a_full_step_reads_each_tensor_once():
    """The model is two of GPT-2's blocks, with its batch and vocabulary."""
    distinct, full, light = launches.count_steps((16, 50257, 1024, 2, 768, 12, 3072, False))
    assert distinct < full[launches.STATISTICS].bytes < 1.1 * distinct
    assert sum(full[part].bytes for part in full.keys() - {launches.MODEL}) < 1.15 * distinct
    assert full[launches.STATISTICS].launches < 130
    assert "light tier" in light and "light tier" not in full
