"""Imports an optional package, or says how to install it."""

import importlib
from typing import Any

from layerscope._errors import MissingPackageError


def import_optional(package: str, extra: str, needers: str) -> Any:
    """Import a package that the named extra installs. ``needers`` is what needs it, as a plural."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingPackageError(
            f"{needers} need {package}, which cannot be imported ({error}). "
            f"Install it with: pip install 'layerscope[{extra}]'"
        ) from error
