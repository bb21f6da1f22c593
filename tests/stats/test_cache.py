"""The kernel's cache, in fresh processes that run a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import layerscope

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's cache folders"),
]

WHOLE_KERNEL = """
import sys
import numpy as np
from layerscope._stats.rows import Series, RowTableBuilder
from layerscope._stats.row_buffer import RowBuffer as Sheet
from layerscope._stats.threads import threads_of as team_of

sheet, series = Sheet(), Series(0, "weight", "w", "")
sheet.use_threads(team_of(None), 2)
for call in (7, 8):
    sheet.add_array(0, series, call, np.full(1 << 22, call, np.uint8))
print(RowTableBuilder([series]).table(sheet.collect(2))["mean"][0].as_py())
print(*sorted({"ml_dtypes", "numba.np.arraymath", "pandas"} & set(sys.modules)))
"""

# A kernel that compiles in a moment, over two files.
SMALL_KERNEL = """
from layerscope._stats.kernel.compiler import entry_point
from layerscope._stats.kernel.sibling import answer

def _ask():
    return answer()

def twice(number):
    return 2 * number

ask = entry_point(_ask, "i8()")
"""
SIBLING = """
from layerscope._stats.kernel.compiler import compiled

@compiled
def answer():
    return {}
"""
ASK = "from layerscope._stats.kernel.small import ask; print(ask())"
CALL_BACK = """
from layerscope._stats.kernel.compiler import c_function
from layerscope._stats.kernel.small import twice
print(c_function(twice, "i8(i8)").ctypes(21))
"""


class Install:
    def __init__(self, folder):
        self.site, self.user_cache = folder / "site", folder / "cache"
        self.kernel = self.site / "layerscope/_stats/kernel"
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(layerscope.__file__).parent, self.site / "layerscope", ignore=ignore)
        (self.kernel / "small.py").write_text(SMALL_KERNEL)
        (self.kernel / "sibling.py").write_text(SIBLING.format(1))
        # Permissions would not stop root, but a file in the folder's place stops everyone.
        (self.kernel / "__pycache__").touch()

    def start(self, code):
        env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
        env |= {"PYTHONPATH": str(self.site), "XDG_CACHE_HOME": str(self.user_cache)}
        command = [sys.executable, "-c", code]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True)

    def run(self, code):
        return output_of(self.start(code))


def output_of(process):
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return output.split()


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_racing_processes_fill_the_user_cache_and_the_next_loads_nothing_slow(install):
    racers = [install.start(WHOLE_KERNEL) for _ in range(2)]
    assert [output_of(racer)[0] for racer in racers] == ["7.5", "7.5"]
    written = {path: path.stat().st_mtime_ns for path in install.user_cache.rglob("*.nb?")}
    assert written
    assert install.run(WHOLE_KERNEL) == ["7.5"]
    assert {path: path.stat().st_mtime_ns for path in install.user_cache.rglob("*.nb?")} == written


def test_a_second_process_compiles_half_of_the_kernel(install):
    two_cores = "import os; os.sched_getaffinity = lambda _: {0, 1}"
    # Without this function, the first process cannot compile that half itself.
    refuse = "import layerscope._stats.kernel.moments as m; del m._scan"
    assert install.run("\n".join([two_cores, refuse, WHOLE_KERNEL]))[0] == "7.5"


def test_no_writable_folder_at_all(install):
    install.user_cache.touch()
    assert install.run(ASK) == ["1"]


def test_a_cache_that_takes_no_bytes(install):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0));"
    assert install.run(limit + ASK) == ["1"]


def test_an_edit_to_another_file_is_noticed(install):
    assert install.run(ASK) == ["1"]
    (install.kernel / "sibling.py").write_text(SIBLING.format(2))
    assert install.run(ASK) == ["2"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_file_that_was_cut_short_is_replaced(install, suffix):
    install.run(ASK)
    [path] = install.user_cache.rglob(f"*.{suffix}")
    os.truncate(path, 40)
    assert install.run(ASK) == ["1"]
    assert path.stat().st_size > 40


@pytest.mark.parametrize(
    "change",
    [
        "del numba.core.caching.FunctionCache",
        "del numba.core.caching.Cache._load_overload",
        "del numba.core.runtime.rtsys",
        "del numba.core.codegen.CPUCodegen.magic_tuple",
        "del numba.core.cpu.CPUTargetOptions",
        "numba.core.caching.Cache.save_overload = lambda self, other: None",
    ],
)
def test_a_private_name_of_numba_that_has_gone_costs_only_a_warning(install, change):
    imports = "import numba.core.caching, numba.core.ccallback, numba.core.runtime"
    # Numba's own modules bind these names as they load, so they load before one goes.
    warm = "numba.njit(lambda: 1)()"
    process = install.start("\n".join([imports, warm, change, ASK, CALL_BACK]))
    output, errors = process.communicate()
    assert (process.returncode, output.split()) == (0, ["1", "42"])
    assert errors.count("LayerscopeWarning: layerscope may be slow to start") == 1


def test_callbacks_fall_back_on_the_public_api_even_if_warnings_are_errors(install):
    change = """
import pkgutil, warnings
from layerscope import LayerscopeWarning
warnings.simplefilter("error", LayerscopeWarning)
find = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: find(name.replace(":CFunc", ":Gone"))
"""
    assert install.run(change + CALL_BACK) == ["42"]
