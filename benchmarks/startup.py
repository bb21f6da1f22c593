"""How long ``import layerscope`` and a first ``watch`` take in a fresh process."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import layerscope

REPEATS = 5

IMPORT = """
import time
start = time.perf_counter()
import layerscope
print(time.perf_counter() - start)
"""

# Timed until the first step's figures are on disk, so that no set-up is left for later.
WATCH = """
import os, tempfile, time
from benchmarks import workloads
model, optimizer, step = workloads.tiny_layers()
with tempfile.TemporaryDirectory() as folder:
    start = time.perf_counter()
    import layerscope
    with layerscope.watch(model, optimizer, path=folder + "/run") as rec:
        rec.log(loss=step())
    print(time.perf_counter() - start)
    assert len(layerscope.open_run(folder + "/run").stats(kind="grad")) == 100
"""

CHECK_READ_ONLY = """
assert layerscope.__file__.startswith(os.environ["PYTHONPATH"])
assert not os.access(os.path.dirname(layerscope.__file__), os.W_OK)
"""


def seconds(code, prefix=(), env=None):
    command = [*prefix, sys.executable, "-c", code]
    root = Path(__file__).parents[1]
    return float(subprocess.check_output(command, cwd=root, env=os.environ | (env or {})))


def report(label, target, *how):
    first = seconds(*how)
    median = statistics.median(seconds(*how) for _ in range(REPEATS))
    verdict = "met" if median < target else "MISSED"
    print(f"{label}: {median:.3f} s, target {target} s: {verdict} (first try {first:.3f} s)")
    return median < target


def read_only_copy(folder):
    """Install a copy with no cached kernels. Return a command prefix that cannot write to it."""
    package = folder / "layerscope"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(layerscope.__file__).parent, package, ignore=ignore)
    compileall.compile_dir(package, quiet=1)
    if os.geteuid() == 0:
        # Permissions do not stop root. The mount is private, and ends with the process.
        mount = 'mount --bind -o ro "$0" "$0" && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", mount, str(folder)]
    for path in [package, *package.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)
    return []


def main():
    # As pip does, except for an editable install.
    compileall.compile_dir(Path(layerscope.__file__).parent, quiet=1)
    verdicts = [report("import layerscope", 0.3, IMPORT), report("first watch", 2, WATCH)]
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder, "site")
        env = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(Path(folder, "cache"))}
        how = (WATCH + CHECK_READ_ONLY, read_only_copy(site), env)
        verdicts.append(report("first watch, read-only install", 2, *how))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
