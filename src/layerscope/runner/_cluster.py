"""This process's place among the workers, from ``TF_CONFIG``."""

import json
import os
from typing import NamedTuple

from layerscope._errors import UsageError

_EXAMPLE = '{"cluster": {"worker": ["a:1234", "b:1234"]}, "task": {"type": "worker", "index": 0}}'


class Place(NamedTuple):
    workers: int = 1
    is_chief: bool = True


def find_place() -> Place:
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        cluster = config.get("cluster") or {}
        others = sorted(cluster.keys() - {"chief", "worker"})
        if not cluster:
            return Place()
        kind, index = config["task"]["type"], int(config["task"].get("index", 0))
        listed = all(isinstance(addresses, list) for addresses in cluster.values())
        is_member = listed and 0 <= index < len(cluster[kind])
    except (ValueError, LookupError, TypeError, AttributeError):
        is_member = False
    if not is_member:
        raise UsageError(f"TF_CONFIG must be JSON with a cluster and one of its tasks: {_EXAMPLE}")
    if others:
        raise UsageError(f"TF_CONFIG has a {others[0]!r} job. Use only 'chief' and 'worker'.")
    leader = "chief" if cluster.get("chief") else "worker"
    return Place(sum(map(len, cluster.values())), (kind, index) == (leader, 0))
