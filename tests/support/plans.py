"""Runs `omnigrpo plan` on the shipped Omni recipes in this process."""

import pytest

from omnigrpo.flows.cli import checks
from omnigrpo.tasks.preflight import review
from omnigrpo.tasks.preflight.findings import Findings
from tests.support.released import OMNI_30B, ON_VLLM

CLEVR, MMPR = "omni-clevr-1n8g", "omni-mmpr-4n8g"


@pytest.fixture(autouse=True)
def without_probes(monkeypatch):
    """Skip the hub and the runtime, which take seconds and which test_plan.py covers."""
    monkeypatch.setattr(review, "_run_probes", lambda *_: Findings(model=OMNI_30B))


def plan(name, overrides=""):
    """Plan with vLLM, which asks more of a layout, unless the overrides name another engine."""
    return as_shipped(name, " ".join([*ON_VLLM, overrides]))


def as_shipped(name, overrides=""):
    return checks.plan(name, overrides.split())[0]
