import pytest

from tests.record.torch.distributed.launcher import ENVIRONMENT, launching, ranks  # noqa: F401
from tests.support.child_tests import environment_with


@pytest.fixture(scope="session")
def stack_ranks():
    """Like `ranks`, in processes that have DeepSpeed and the trainers."""
    variables = {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": ENVIRONMENT["GLOO_SOCKET_IFNAME"]}
    imports = "deepspeed", "transformers.trainer", "transformers.models.gpt2", "lightning"
    yield from launching(environment_with("stacks") | variables, *imports)


@pytest.fixture(scope="session")
def unpartitioned(tmp_path_factory):
    """The runs of `partitioned.Net` in one process, by whether its optimizer has two groups."""
    from tests.record.torch.distributed.partitioned import record_alone

    folder = tmp_path_factory.mktemp("unpartitioned")
    return {grouped: record_alone(folder / str(grouped), grouped) for grouped in (False, True)}
