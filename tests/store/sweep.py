"""A folder of small runs in every state, built without a framework."""

import json
import math
import shutil

import numpy as np

from tests.store.synthetic import new_writer, stats, table_of

STEPS = 12
FALLING = {step: 1 / (step + 1) for step in range(STEPS)}
MARKUP = "=1+1<img src=x onerror=alert(1)>[red]"


def record(path, logged=None, hparams=None, flushes=1, status="finished", **options):
    """Write a run. ``logged`` has values by name and step. With no status, it is left open."""
    logged = {"loss": FALLING} if logged is None else logged
    writer = new_writer(path, **options)
    writer.set_hparams(hparams or {}, {})
    for steps in np.array_split(np.arange(STEPS), flushes):
        rows = [(step, "recorder", "time", 0.01) for step in steps]
        for name, values in logged.items():
            rows += [(step, "user", name, values[step]) for step in steps if step in values]
        step, source, name, value = map(list, zip(*rows, strict=True))
        writer.append("stats", stats(steps))
        writer.append(
            "scalars", table_of("scalars", step=step, source=source, name=name, value=value)
        )
    if status:
        writer.close(status)
    return writer


def build_sweep(root):
    """Fill a folder, and return the writer of its live run, for the caller to close."""
    same = {"batch_size": 32, "lr": 0.001}
    clashing = {"steps": 500, "hparams.steps": 1}
    validated = {"loss": FALLING, "val_loss": {3: 0.9, 7: 0.5, 11: 0.75}}
    record(root / "lr-2", validated, same | {"lr": 0.002} | clashing)
    record(root / "lr-10", hparams=same | {"lr": 0.01, "seed": 2**63 + 1, "note": MARKUP})
    spoilt = {step: loss if step < 7 else math.nan for step, loss in FALLING.items()}
    logged = {"loss": spoilt, "val_loss": {3: 2.0, 11: math.nan}}
    record(root / "deep/er/nan", logged, same | {"lr": 3.0})
    record(root / "crashed", hparams=same, status="failed")
    for name in ("killed", "cut", "garbled", "lost manifest", "odd meta"):
        record(root / name, hparams=same)
    shutil.rmtree(root / "killed/status")
    next((root / "cut").glob("stats/*")).write_bytes(b"PAR1")
    (root / "garbled/run.json").write_text("{")
    (root / "lost manifest/run.json").unlink()
    manifest = root / "odd meta/run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"meta": {"options": 1}}))
    # Neither a link to a run nor another tool's run.json is a run.
    (root / "latest").symlink_to(root / "lr-2")
    (root / "deep/run.json").write_text('{"experiment": {}}')
    return record(root / "live", hparams=same, status=None)
