import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot

import layerscope
from layerscope.compat.nnmoduletools import NPZComparer, err_comparer, model_tpu_comparer
from layerscope.compat.nnmoduletools.comparer import Reporter
from layerscope.compat.nnmoduletools.comparer._elements import ChannelGrid

PROGRAM = "layerscope.compat.nnmoduletools.comparer"
BASE = np.array([1.0, 2.0, 3.0, 4.0])
NEAR = np.array([1.1, 1.9, 3.2, 3.8])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("target.npz", same=BASE, near=BASE)
    np.savez("ref.npz", same=BASE, near=NEAR)


@pytest.fixture
def program(monkeypatch, capsys):
    def run(arguments):
        monkeypatch.setattr(sys, "argv", [PROGRAM, *arguments.split()])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as end:
            # pytest imports a plugin's package with a loader that `run_module` cannot use.
            runpy.run_path(find_spec(f"{PROGRAM}.__main__").origin, run_name="__main__")
        return end.value.code, "".join(capsys.readouterr())

    return run


def indices(printed):
    return re.findall(r"^ +(\([\d, ]*\)) ", printed, re.MULTILINE)


@pytest.mark.parametrize(
    ("target", "reference", "cosine", "euclid"),
    [
        (BASE, NEAR, 0.99835458, 0.94199852),
        (2 * BASE, BASE, 1.0, 0.33333334),
        (BASE + 1, BASE, 0.99380799, 0.68765248),
    ],
)
def test_each_similarity_decides(target, reference, cosine, euclid):
    comparer = NPZComparer(target, reference)
    assert comparer.compare() is True
    assert comparer.compare((cosine - 1e-7, euclid - 1e-7)) is True
    assert comparer.compare((0, euclid + 1e-7), get_failed=True) == (False, ["darray"])
    assert comparer.compare((min(cosine + 1e-7, 1), 0)) is (cosine == 1)


@pytest.mark.slow
def test_the_real_program_needs_no_framework():
    arguments = ["target.npz", "ref.npz", "--tolerance", "0.99,0.90", "--verbose"]
    command = [sys.executable, "-X", "importtime", "-m", PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0
    assert re.search(r"near +close +0\.998354 +0\.941998 .* 17\.0", done.stdout)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert "PASSED" in Path("compare_report/compare_report.md").read_text()


@pytest.mark.parametrize(
    ("tensors", "status"),
    [
        ({"same": BASE, "near": NEAR}, 0),
        ({"same": BASE.reshape(2, 2), "near": NEAR}, 0),
        ({"same": BASE}, 1),
        ({"same": BASE, "near": NEAR, "more": BASE}, 1),
        ({"same": BASE[:3], "near": NEAR}, 1),
        ({"same": BASE * [1, 1, 1, np.nan], "near": NEAR}, 1),
        ({"same": BASE * 2, "near": NEAR}, 1),
    ],
)
def test_exit_status(program, tensors, status):
    np.savez("other.npz", **tensors)
    assert program("other.npz ref.npz -v 0") == (status, "")
    assert not Path("compare_report").exists()


@pytest.mark.parametrize("arguments", ["absent", "-t 0.99", "-v 5", "-a -1", "-d -2"])
def test_bad_input(program, arguments):
    status, printed = program(f"target.npz ref.npz {arguments}")
    assert status == 2
    assert "error" in printed.lower()


@pytest.mark.slow
def test_levels_of_detail(program):
    def pictures(flags):
        status, printed = program(f"-t 0.99,0.99 {flags} target.npz ref.npz -o out -f r")
        assert status == 1
        return printed, Path("out/r.md").read_text().count("![")

    assert pictures("-v 1")[1] == 0
    printed, drawn = pictures("-v 2")
    assert "[2] is 3, not 3.2" in printed
    assert drawn == 0
    printed, drawn = pictures("-s --verbose")
    assert "same" not in printed
    assert drawn == 1
    assert pictures("-v 4")[1] == 2
    assert program("target.npz ref.npz same -t 1,1 -v 0")[0] == 0


def test_info_and_dump_replace_the_report(program):
    status, printed = program("target.npz ref.npz -i -t 1,1")
    assert status == 0
    assert "tensor='near', #shape (4,)" in printed
    status, printed = program("target.npz ref.npz near --dump --abs_tol 0.15 --rel_tol 0")
    assert status == 0
    assert indices(printed) == ["(0,)", "(1,)", "(2,)", "(3,)"]
    assert [line.endswith("!") for line in printed.splitlines()[2:6]] == [False, False, True, True]
    assert indices(program("target.npz ref.npz near -d 2")[1]) == ["(0,)", "(2,)"]
    assert not Path("compare_report").exists()


def test_other_ways_to_name_the_sides():
    np.savez("err.npz", x_actual=BASE, x_desired=NEAR)
    np.savez("a_model_out.npz", x=BASE)
    np.savez("a_tpu_out.npz", x=NEAR)
    for comparer in (
        err_comparer("err.npz"),
        model_tpu_comparer("a_tpu_out.npz"),
        model_tpu_comparer("a_model_out.npz"),
        NPZComparer({"x": BASE}, np.load("a_tpu_out.npz")),
    ):
        assert (list(comparer.target["x"]), list(comparer.ref["x"])) == (list(BASE), list(NEAR))
    assert not NPZComparer(BASE.reshape(2, 2), BASE, allow_reshape=False).compare()


def test_a_plot_shows_only_what_is_past_the_tolerance_and_a_dump_follows_it(monkeypatch, capsys):
    reference = np.arange(1.0, 37).reshape(1, 4, 1, 3, 3)
    target = reference * 1.0001
    target[0, 0, 0, 0, 0], target[0, 3, 0, 1, 2] = np.nan, 50
    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf().axes[3].images[0]))
    comparer = NPZComparer(target, reference)
    comparer.plot_vs("darray", slices=(0, (2, 4)), c_columns=2)

    pixels = shown[0].get_array()
    assert np.argwhere((pixels != pixels[0, 0]).any(axis=2)).tolist() == [[1, 5]]
    comparer.dump_vs_plot(top_k=20)
    assert indices(capsys.readouterr().out) == ["(0, 3, 0, 1, 2)"]
    comparer.dump_vs(top_k=20)
    assert indices(capsys.readouterr().out) == ["(0, 0, 0, 0, 0)", "(0, 3, 0, 1, 2)"]
    with pytest.raises(layerscope.LayerscopeError, match="Did you mean 'darray'"):
        comparer.plot_vs("array")
    with pytest.raises(layerscope.LayerscopeError, match=r"resize_hw=\(2, 2\)"):
        comparer.plot_vs(resize_hw=(2, 2))


@pytest.mark.parametrize(
    ("shape", "options", "places"),
    [
        ((3, 1, 2), {"c_columns": 2}, [[0, 1, 2, 3], [4, 5, -1, -1]]),
        ((3, 1, 2), {"c_columns": 2, "index": (1, 0)}, [[4, 5]]),
        ((2, 3), {"transpose_hw": True}, [[0, 3], [1, 4], [2, 5]]),
        ((3,), {"resize_hw": "square"}, [[0, 1], [2, -1]]),
        ((6,), {"resize_hw": "rectangle"}, [[0, 1], [2, 3], [4, 5]]),
        ((4,), {"resize_hw": (-1, 3)}, [[0, 1, 2], [3, -1, -1]]),
        ((2, 1, 2), {"mix_axis": [0, 1]}, [[0, 1], [2, 3]]),
        ((2, 3), {"slices": (-1, None, 1)}, [[1, 4]]),
        ((), {}, [[0]]),
    ],
)
def test_layouts(shape, options, places):
    assert ChannelGrid(**options).indices(shape).tolist() == places


def test_a_report_of_ones_own():
    with Reporter("out", "report.md"):
        comparer = NPZComparer("target.npz", "ref.npz")
        print("# Title")
        comparer.plot_vs_auto(tensor="near", save_fig=True, save_dir="plots")
        comparer.dump_vs_plot(top_k=1)
    report = Path("out/report.md").read_text()
    assert report.startswith("# Title\n\n![Heatmaps](plots/near_diff.png)\n")
    assert indices(report) == ["(0,)"]
    assert Path("out/plots/near_diff.png").read_bytes().startswith(b"\x89PNG")
