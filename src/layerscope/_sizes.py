"""Amounts of memory, in words."""


def size(count: float, unit: str = "B") -> str:
    """Return three significant digits, in powers of 1,000."""
    for prefix in ("", "k", "M", "G", "T"):
        if abs(count) < 999.5:
            return f"{count:.3g} {prefix}{unit}"
        count /= 1000
    return f"{count:,.1f} P{unit}"
