"""TrainSense's classes that need no model: the machine, rules of thumb and the log."""

import logging
import os
import platform
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from layerscope import LayerscopeError, system
from layerscope._system.limits import ResourceLimits
from layerscope.compat import trainsense as ts
from layerscope.compat.trainsense import _advice
from layerscope.compat.trainsense._advice import advice_on_load
from tests.system.conftest import driver  # noqa: F401

pytestmark = pytest.mark.usefixtures("torch")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.slow
def test_the_package_is_light_and_the_callback_says_what_it_needs():
    script = """
import sys
from layerscope.compat import trainsense
assert trainsense.utils.print_section is trainsense.print_section
assert not {"torch", "transformers", "pandas", "matplotlib"} & set(sys.modules)
from layerscope.compat.trainsense import DeepAnalyzer, TrainStepMonitorHook
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
from layerscope.compat.trainsense import *
TrainSenseTRLCallback()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith("pip install transformers\n"), done.stderr


def test_the_configuration(torch):
    summary = ts.SystemConfig().get_summary()
    known = {
        "os": f"{platform.system()} {platform.release()}",
        "python_version": platform.python_version(),
        "cpu_cores": os.cpu_count(),
        "total_memory_gb": round(psutil.virtual_memory().total / 2**30, 2),
        "pytorch_version": torch.__version__,
        "cuda_available": torch.cuda.is_available(),
        "gpu_count": len(summary["gpu_info"]),
    }
    assert known.items() <= summary.items()
    assert summary.keys() - known.keys() == {"cuda_version", "cudnn_version", "gpu_info"}


def test_the_diagnostics():
    sent = psutil.net_io_counters().bytes_sent
    found = ts.SystemDiagnostics(cpu_interval=0.1).diagnostics()
    assert 0 <= found["cpu_usage_percent"] <= 100
    assert len(found["cpu_usage_per_core_percent"]) == psutil.cpu_count()
    assert 0 < found["memory_total_bytes"] <= psutil.virtual_memory().total
    share = 100 * found["memory_used_bytes"] / found["memory_total_bytes"]
    assert found["memory_usage_percent"] == pytest.approx(share)
    assert found["disk_total_bytes"] == shutil.disk_usage(".").total
    assert found["net_bytes_sent"] >= sent


@pytest.mark.usefixtures("driver")
def test_gpus_in_each_class():
    total, monitor = 16e9 / 2**20, ts.GPUMonitor()
    second = {
        "id": 1,
        "uuid": "GPU-ab22",
        "name": "Fake 100",
        "driver_version": "550.54.15",
        "load": 87,
        "memory_used_mb": total / 8,
        "memory_total_mb": total,
        "memory_free_mb": total * 7 / 8,
        "memory_utilization_percent": 12.5,
        "temperature_celsius": 61,
    }
    assert monitor.is_available()
    assert monitor.get_gpu_status()[1] == pytest.approx(second)
    summary = monitor.get_status_summary()
    assert (summary["count"], summary["avg_load_percent"]) == (3, 87)
    assert summary["total_memory_used_mb"] == pytest.approx(6e9 / 2**20)
    with ts.RealTimeMonitor() as watching:
        pass
    assert watching.get_history()[-1]["gpu_status"][1] == pytest.approx(second)
    config = ts.SystemConfig()
    assert config.get_summary()["gpu_info"] == [{"name": "Fake 100", "memory_total_mb": total}] * 3
    # With its gradients and Adam's state, each parameter takes 16 bytes.
    for parameters, fits in ((0.9e9, True), (1.1e9, False)):
        analyzer = ts.TrainingAnalyzer(8, 1e-4, 3, config, {"total_parameters": parameters})
        assert ("unlikely to fit" not in analyzer.check_hyperparameters()[0]) == fits


def test_a_full_or_starved_gpu_is_noticed(driver):  # noqa: F811
    driver.gpus[2].used = 15 * 10**9
    facts = system()
    facts["memory"]["used_percent"], facts["cpu"]["load_percent"] = 50, 99
    facts["gpus"][0]["load_percent"] = 5
    starved, full = advice_on_load(facts)
    assert "GPU 0 may be waiting" in starved.message
    assert "GPU 2 is nearly full" in full.message


def test_without_a_driver_there_are_no_gpus(driver):  # noqa: F811
    driver.init_code = driver.nvml.NVML_ERROR_DRIVER_NOT_LOADED
    monitor = ts.GPUMonitor()
    assert not monitor.is_available()
    assert (monitor.get_gpu_status(), monitor.get_status_summary()) == ([], None)


def test_each_start_of_a_monitor_begins_a_history():
    monitor = ts.RealTimeMonitor(interval_sec=0.06, monitor_gpu=False)
    assert monitor.get_history() == []
    for _ in range(2):
        began = time.time()
        with monitor:
            while len(monitor.get_history()) < 2 and time.time() < began + 60:
                time.sleep(0.02)
        history = monitor.get_history()
        assert began < history[0]["timestamp"] < history[1]["timestamp"] < time.time()
        for snapshot in history:
            assert 0 <= snapshot["cpu_usage_percent"] <= 100
            assert 0 < snapshot["memory_usage_percent"] < 100
            assert 0 < snapshot["memory_used_gb"] < psutil.virtual_memory().total / 2**30


def test_hyperparameters_are_checked_and_adjusted():
    model = {"total_parameters": 1000, "layer_types_summary": {"BatchNorm1d": 1}}
    sound = {"batch_size": 64, "learning_rate": 3e-4, "epochs": 5}
    assert ts.TrainingAnalyzer(**sound, arch_info=model).auto_adjust() == sound
    assert ts.TrainingAnalyzer(**sound).summary() == sound
    analyzer = ts.TrainingAnalyzer(2, 0.1, 1000, arch_info=model)
    size, rate, epochs = analyzer.check_hyperparameters()
    assert ("normalisation" in size, "0.1 is high" in rate, "overfitting" in epochs) == (True,) * 3
    assert analyzer.auto_adjust() == {"batch_size": 32, "learning_rate": 1e-3, "epochs": 10}


def test_a_batch_must_fit_in_the_machine_or_its_container(torch, monkeypatch):
    def advised(size, **known):
        return ts.TrainingAnalyzer(size, 1e-3, 5, **known).auto_adjust()["batch_size"]

    # Its input is small, and its output takes 400 kB for each sample.
    info = ts.ArchitectureAnalyzer(torch.nn.Linear(2, 100_000)).analyze()
    known = {"arch_info": info, "system_config": ts.SystemConfig()}
    assert advised(10**9, **known) * 400_000 < psutil.virtual_memory().total
    assert advised(10**12) < 10**12
    assert advised(512, **known) == 512
    limits = ResourceLimits()
    limits.memory_bytes = 100 * 10**6
    monkeypatch.setattr(_advice, "ResourceLimits", lambda: limits)
    assert 64 <= advised(512, **known) == advised(512, arch_info=info) <= 250


def test_suggestions_name_pytorch_classes(torch):
    helper = ts.OptimizerHelper
    suggestion = helper.suggest_optimizer(2560, 1, "RNN")
    assert suggestion.startswith("AdamW (")
    assert "recurrent" in suggestion
    scheduler = helper.suggest_learning_rate_scheduler("sgd with momentum")
    assert hasattr(torch.optim.lr_scheduler, scheduler.split()[0])
    assert "SGD at 0.1" in scheduler
    rates = [helper.suggest_initial_learning_rate(kind, 10**8) for kind in ("CNN", "Transformer")]
    assert rates == [1e-3, 3e-4]
    cases = [(0.1, 9), (0.1, 10), (2e-6, 10)]
    adjusted = [helper.adjust_learning_rate_on_plateau(*case)[0] for case in cases]
    assert adjusted == [0.1, pytest.approx(0.01), None]


def test_a_starting_set_follows_the_data():
    def suggest(samples):
        ultra = ts.UltraOptimizer({"data_size": samples}, {"total_parameters": 1290}, {})
        result = ultra.compute_heuristic_hyperparams()
        assert list(result) == ["hyperparameters", "reasoning"]
        assert result["reasoning"].keys() == result["hyperparameters"].keys()
        return result["hyperparameters"]

    assert suggest(1e4) == {
        "batch_size": 64,
        "learning_rate": 1e-3,
        "epochs": 32,
        "optimizer_name": "AdamW",
        "scheduler_name": "CosineAnnealingLR",
    }
    assert suggest(100)["batch_size"] == 8


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ts.TrainingAnalyzer(0, 0.1, 5), "batch_size"),
        (lambda: ts.TrainingAnalyzer(8, -1, 5), "learning_rate"),
        (lambda: ts.UltraOptimizer(10_000, {}, {}), "training_data_stats"),
        (lambda: ts.RealTimeMonitor(interval_sec=0), "interval"),
        (lambda: ts.SystemDiagnostics(-1), "cpu_interval"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(LayerscopeError, match=words):
        call()


def test_the_log_has_each_message_once(tmp_path, capsys):
    path, name = tmp_path / "logs" / "train.log", "test_trainsense_machine"
    ts.TrainLogger(str(path), logger_name=name)
    logger = ts.TrainLogger(str(path), level=logging.WARNING, logger_name=name)
    logger.log_info("quiet")
    logger.log_error("100% loud")
    try:
        raise KeyError("cause")
    except KeyError:
        logger.log_critical("ended")
    ts.print_section("Title", "-", 9)
    ts.TrainLogger(None, log_to_console=False, logger_name=name)
    lines = path.read_text().splitlines()
    assert lines[0].endswith(f"ERROR {name}: 100% loud")
    assert lines[1].endswith("ended")
    assert lines[-1] == "KeyError: 'cause'"
    assert capsys.readouterr().out.splitlines() == [*lines, "", "-" * 9, "  Title", "-" * 9]
    with pytest.raises(LayerscopeError, match="another log_file"):
        ts.TrainLogger(str(tmp_path), logger_name=name)
