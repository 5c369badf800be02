"""Plans of the shipped Omni recipes, made at once."""

import pytest

from omnigrpo.core.planning.released import OMNI_30B
from omnigrpo.flows.cli import checks
from omnigrpo.tasks.preflight import review
from omnigrpo.tasks.preflight.findings import Findings

CLEVR, MMPR = "omni-clevr-1n8g", "omni-mmpr-4n8g"


@pytest.fixture(autouse=True)
def asking_nobody(monkeypatch):
    """The hub and the runtime are test_plan.py's subject, and would take seconds a plan."""
    monkeypatch.setattr(review, "_look_around", lambda *_: Findings(model=OMNI_30B))


def plan(name, overrides=""):
    return checks.plan(name, overrides.split())[0]
