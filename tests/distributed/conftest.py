from tests.distributed.launcher import ranks  # noqa: F401
