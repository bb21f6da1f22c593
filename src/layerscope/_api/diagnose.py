"""Says what went wrong in a run."""

import os
from collections.abc import Callable, Iterable

from layerscope._api.run import Run, open_run
from layerscope._diagnose.engine import diagnose_run, not_checked
from layerscope._diagnose.finding import Finding, Findings
from layerscope._errors import NotRecordedError, UnsupportedError


def diagnose(
    run_or_path: Run | str | os.PathLike[str],
    *,
    rules: Iterable[Callable[[Run], Iterable[Finding] | Finding | None]] = (),
) -> list[Finding]:
    """Return what is wrong with a run, root cause first. A healthy run has nothing above "info".

    ``rules`` are your own checks, run beside the built-in ones: each takes the run, and returns
    or yields findings.
    """
    run = run_or_path if isinstance(run_or_path, Run) else open_run(run_or_path)
    own: list[Finding] = []
    for rule in [rules] if callable(rules) else rules:
        name = getattr(rule, "__name__", repr(rule))
        try:
            result = rule(run)
            found = list(result) if isinstance(result, Iterable) else [result] if result else []
        except NotRecordedError as error:
            own.append(not_checked(f"Could not check for {name}: {error}", [name]))
            continue
        for item in found:
            if not isinstance(item, Finding):
                raise UnsupportedError(
                    f"The rule {name} gave {item!r:.60}. It must give layerscope.Finding objects."
                )
            own.append(item)
    return Findings(diagnose_run(run._reader, own))
