"""The pytest plugin, which has the fixture ``healthy_training``.

pytest loads this file in every session on a machine that has layerscope. So it imports nothing
else of the package, and uses nothing that an old pytest lacks. The work is in `training`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from layerscope._pytest.training import HealthyTraining

_unchecked: dict[object, "HealthyTraining"] = {}


@pytest.fixture
def healthy_training(
    request: "pytest.FixtureRequest", tmp_path_factory: "pytest.TempPathFactory"
) -> Iterator["HealthyTraining"]:
    """Record what the test trains, with probes on, and fail the test if layerscope finds a fault.

    PyTorch and Keras models are found by themselves, and others through layerscope.watch. The
    methods ignore(*kinds) and fail_on(*severities_or_kinds) choose what counts.
    """
    from layerscope._pytest.training import HealthyTraining

    training = _unchecked[request.node] = HealthyTraining(tmp_path_factory.mktemp("layerscope"))
    yield training
    has_failed_by_itself = _unchecked.pop(request.node, None) is not None
    training.stop()
    if has_failed_by_itself and training.paths and (faults := training.faults()):
        print(faults)  # They may say why, and pytest shows this beside the test's own failure.


# A failure in the fixture's teardown would count as an error beside a test that passed. This runs
# after pytest's own hook has called the test, and only if the test raised nothing.
@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: "pytest.Item") -> None:
    if training := _unchecked.pop(item, None):
        training.stop()
        if faults := training.faults():
            pytest.fail(faults, pytrace=False)
