import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_torch():
    """Makes what a test draws independent of the tests that ran before it."""
    torch.manual_seed(0)
