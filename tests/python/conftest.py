import hypothesis
import pytest
import torch

import nybble

hypothesis.settings.register_profile(
    "nybble", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("nybble")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=nybble.cpu.targets())
def target(request):
    """Runs a test on each instruction set that this machine has."""
    before = nybble.cpu.target()
    nybble.cpu.set_target(request.param)
    yield request.param
    nybble.cpu.set_target(before)
