"""The names that a tag or a branch may have. Needs no Icechunk, so options can be checked early."""

import re

from layerscope._errors import UsageError

# A name becomes part of a path, and has to survive every file system and object store.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._=-]{0,99}")


def check_name(name: object, what: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(
            f"{name!r:.120} cannot name a {what}. Use up to 100 ASCII letters, digits and . _ = -, "
            "starting with a letter or a digit."
        )
    return name
