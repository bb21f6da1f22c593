"""Spots a NaN in rows that have just been written, which takes no diagnosis of the whole run."""

from collections import deque

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layerscope._diagnose.finding import Finding
from layerscope._util.arrow import values_of
from layerscope._util.loss_names import loss_name

_KEPT_SKIPS = 1000


class NanSpotter:
    """Finds the first NaN or infinity that did harm, which one in a skipped update does not.

    Attributes:
        harm: The step of that NaN, once there is one.
    """

    def __init__(self) -> None:
        self.harm: int | None = None
        self._skipped: deque[int] = deque(maxlen=_KEPT_SKIPS)
        # Steps with a bad loss or gradient, whose update has been neither made nor skipped yet.
        self._undecided: set[int] = set()
        self._decided = -1
        self._loss_name: str | None = None

    def notice(self, stats: pa.Table | None, scalars: pa.Table) -> int | None:
        """Look at new rows. Return the first step worth a diagnosis, whether harmed or not."""
        losses, gradients, lasting = self._bad_losses(scalars), set[int](), set[int]()
        if stats:
            bad = np.flatnonzero(values_of(stats, "nans") + values_of(stats, "infs"))
            if bad.size:
                rows = stats.select(["step", "kind"]).take(bad)
                at, kinds = rows["step"].to_numpy(), rows["kind"].cast(pa.string()).to_numpy()
                gradients = set(at[kinds == "grad"].tolist())
                lasting = set(at[(kinds == "update") | (kinds == "weight")].tolist())
        skipped = set(self._skipped)
        flags = scalars.filter(pc.equal(scalars["name"].cast(pa.string()), "skipped"))
        steps = values_of(flags, "step")
        self._decided = int(steps.max(initial=self._decided))
        self._skipped.extend(new := steps[values_of(flags, "value") > 0].tolist())
        applied = (self._undecided | losses | gradients) - skipped.union(new)
        self._undecided = {step for step in applied if step > self._decided}
        if self.harm is None:
            self.harm = min(applied - self._undecided | lasting, default=None)
        return min(applied | losses | lasting, default=None)

    @property
    def harm_at_end(self) -> int | None:
        """`harm`, or else the NaN of a step that never got as far as its update."""
        return min(self._undecided, default=None) if self.harm is None else self.harm

    def _bad_losses(self, scalars: pa.Table) -> set[int]:
        names = scalars["name"].unique().to_pylist()
        self._loss_name = loss_name([*names, self._loss_name or ""])
        odd = np.flatnonzero(~np.isfinite(values_of(scalars, "value")))
        rows = scalars.take(odd).to_pylist() if odd.size else []
        return {row["step"] for row in rows if row["name"] == self._loss_name}


def plain_finding(step: int, rank: int | None = None) -> Finding:
    """Return the finding for a NaN whose cause has not been looked for."""
    where = "" if rank is None else f" on rank {rank}"
    return Finding(
        kind="non_finite",
        severity="error",
        step=step,
        message=f"The loss, a gradient or a weight became NaN or infinite at step {step}{where}.",
        evidence={} if rank is None else {"rank": rank},
        advice="For the layer and the cause, run layerscope diagnose on this run.",
    )
