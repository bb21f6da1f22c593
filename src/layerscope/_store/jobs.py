"""A process's place in a job of several, which all write one run."""

from typing import NamedTuple


class Job(NamedTuple):
    rank: int = 0
    size: int = 1
    # The same on every rank, and on no other job's. It can serve as a folder's name.
    token: str = ""


ALONE = Job()
