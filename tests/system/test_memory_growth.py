import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import layerscope
from layerscope._diagnose.history import ScalarCurve
from layerscope._diagnose.rules.memory import find_climb
from layerscope._store.manifest import Job
from layerscope._store.writer import RunWriter
from tests.store.synthetic import table_of

STEPS = np.arange(1000)
NOISE = np.random.default_rng(0).uniform(0, 40e6, len(STEPS))
HEALTHY = {
    "flat": 0 * STEPS,
    "warm-up": np.minimum(STEPS, 200) * 5e6,
    "slow warm-up": 2e9 * (1 - np.exp(-STEPS / 250)),
    "allocator": 3e8 * np.log1p(STEPS),
    "largest batch so far": np.maximum.accumulate(NOISE) * 100,
    "jump": (STEPS > 500) * 2e9,
    "late jump": (STEPS > 990) * 2e9,
    "two jumps": (STEPS // 400) * 1e9,
    "freed each epoch": (STEPS % 250) * 4e6,
    "a cache that fills": np.minimum(STEPS, 700) * 2e6,
    "buffers": STEPS * 3e4,
}
LEAKS = {
    "steady": (STEPS * 1e6, 0),
    "late": (np.maximum(STEPS - 900, 0) * 5e6, 900),
    "each epoch": ((STEPS // 50) * 5e7, 49),
    "after a jump": ((STEPS > 100) * 2e9 + np.maximum(STEPS - 600, 0) * 2e6, 600),
}


def growth(path):
    return [finding for finding in layerscope.diagnose(path) if finding.kind == "memory_growth"]


@pytest.mark.parametrize("shape", HEALTHY)
def test_memory_that_settles_is_no_leak(shape):
    assert find_climb(ScalarCurve(STEPS, 5e8 + HEALTHY[shape] + NOISE), 80e6) is None


@pytest.mark.parametrize("shape", LEAKS)
def test_a_leak_is_dated_and_sized(shape):
    values, onset = LEAKS[shape]
    climb = find_climb(ScalarCurve(STEPS, 5e8 + values + NOISE), 80e6)
    assert climb.onset == pytest.approx(onset, abs=25)
    assert climb.bytes_per_step == pytest.approx((values[-1] - values[onset]) / (999 - onset), 0.2)


def test_a_few_steps_prove_nothing():
    assert find_climb(ScalarCurve(STEPS[:10], STEPS[:10] * 1e9), 80e6) is None


@pytest.mark.slow
def test_losses_kept_with_their_graphs_are_found_in_real_training(tmp_path):
    pytest.importorskip("torch")
    script = Path(__file__).with_name("leaking.py")
    faults = ["none", "graphs", "jump"]
    subprocess.run([sys.executable, script, tmp_path, *faults], check=True, timeout=300)
    assert growth(tmp_path / "none") == growth(tmp_path / "jump") == []
    [finding] = growth(tmp_path / "graphs")
    assert finding.severity != "info" and "loss.item()" in finding.advice
    assert 20 <= finding.step <= 70
    # Each graph holds the Tanh's output. The allocator may waste as much again, and more.
    assert 0.8 < finding.evidence["bytes_per_step"] / (640 * 1024 * 4) < 4
    assert finding.evidence["runs_out_at_step"] > 240 and finding.evidence["seconds_left"] > 0


def test_one_ranks_gpu_is_named_and_ranks_stay_apart(tmp_path):
    job = {"meta": {"world_size": 2}, "max_bytes": 10**9, "on_error": print}
    writers = [RunWriter(str(tmp_path), job=Job(rank, 2, "job"), **job) for rank in range(2)]
    for rank, writer in enumerate(writers):
        for name, value in {
            "gpu/1/memory_bytes": 9e9 - 8e9 * rank + STEPS * 1e7 * rank,
            "gpu/1/memory_limit_bytes": 16e9,
            "time": STEPS,
        }.items():
            rows = table_of("scalars", step=STEPS, source="system", name=name, value=value)
            writer.append("scalars", rows)
        writer.close()
    [finding] = growth(tmp_path)
    assert (finding.severity, finding.step, finding.evidence["rank"]) == ("error", 0, 1)
    assert finding.evidence["runs_out_at_step"] == pytest.approx(1500, abs=1)
    assert "GPU 1 of rank 1 grows by 10 MB a step" in finding.message
    first = layerscope.open_run(tmp_path).resources().query("step == 0")
    assert first[["rank", "gpu/1/memory_bytes"]].values.tolist() == [[0, 9e9], [1, 1e9]]
