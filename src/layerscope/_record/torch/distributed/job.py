"""Finds this process's rank, and a token that names its whole job, without waiting for any rank."""

import hashlib
import os
import secrets
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from layerscope._frameworks.torch.distributed_internals import default_store
from layerscope._store.manifest import ALONE, Job

_PATIENCE = timedelta(seconds=10)
_LAUNCH_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    *("TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)

_tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def current_job() -> Job:
    """Return this process's rank, the world size and the job's token, or `ALONE` outside a job.

    This works before ``init_process_group`` too, from the launcher's environment variables.
    """
    if not dist.is_available():
        return ALONE
    group = dist.group.WORLD
    if group is not None:
        rank, size = group.rank(), group.size()
    else:
        words = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
        rank, size = map(int, words) if all(map(str.isdecimal, words)) else (0, 1)
    if size < 2:
        return ALONE
    # torchrun's own store comes first, since it is there before the process group and after it.
    token = _token_from_torchrun(rank)
    if token is None and group is not None:
        if group not in _tokens and (store := default_store()) is not None:
            with suppress(RuntimeError):
                _tokens[group] = _agree(store, rank)
        token = _tokens.get(group)
    return Job(rank, size, token or _token_from_environment())


def job_store() -> Any:
    """Return the key-value store of the default process group, or None while there is no group."""
    return default_store() if dist.is_available() and dist.is_initialized() else None


@cache
def _token_from_torchrun(rank: int) -> str | None:
    """Return the token agreed through torchrun's key-value store, or None if it has none.

    See ``TORCHELASTIC_USE_AGENT_STORE`` in ``torch/distributed/rendezvous.py``.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with suppress(RuntimeError, KeyError, ValueError):
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = dist.TCPStore(host, port, timeout=_PATIENCE)  # type: ignore[attr-defined]
            return _agree(store, rank)
    return None


def _agree(store: Any, rank: int) -> str:
    """Return the job's token from a key-value store, in which the first proposal of any rank wins.

    A token from before a restart is replaced. None of the requests waits for another rank.
    """
    node, restarts = (os.environ.get(n, "0") for n in ("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"))
    outdated = ""
    while True:
        # `secrets` leaves the random state that training may depend on untouched.
        proposal = time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(3)
        token: str = store.compare_set("layerscope/job", outdated, proposal).decode()
        # A store can outlive its workers, so the token is valid only if this machine has not
        # restarted since, and this rank has not used it. Each machine counts its own restarts.
        named_at = store.compare_set(f"layerscope/{token}/node/{node}", "", restarts).decode()
        if named_at == restarts and store.add(f"layerscope/{token}/rank/{rank}", 1) == 1:
            return token
        outdated = token


def _token_from_environment() -> str:
    """Return a token made from the launcher's environment variables, as a last resort.

    A later job may get the same token. It is still recognised as new, since its ranks are already
    taken.
    """
    text = repr([os.environ.get(name) for name in _LAUNCH_VARIABLES])
    return "job-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
