"""Amounts of memory, in words."""


def size(count: float) -> str:
    """Return three significant digits, in powers of 1,000."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
