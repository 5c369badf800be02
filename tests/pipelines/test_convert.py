"""The convert job within the memory that it was granted."""

import pytest
import torch

from omnigrpo.core.errors import UserError
from omnigrpo.core.planning.conversion import granted_memory, parity_memory
from omnigrpo.core.planning.released import MODELS
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.verification import parity
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.pipelines import convert
from tests.support.pieces import written_at


@pytest.mark.parametrize(
    ("runtime", "mib", "dtype"),
    [("slurm", 128 * 1024, torch.bfloat16), ("slurm", 0, torch.float32), ("kuberay", 0, torch.bfloat16)],
)
def test_on_a_large_host_the_parity_check_keeps_to_the_jobs_share(runtime, mib, dtype, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(mib))
    memory = parity.psutil.virtual_memory()._replace(available=2**41)
    monkeypatch.setattr(parity.psutil, "virtual_memory", lambda: memory)
    recipe = load_recipe("deepseek-v3-math", [f"cluster.runtime={runtime}"])
    model = MODELS[recipe.model.source]
    assert parity_memory(model, 2) < 127 < parity_memory(model, 4)
    assert parity._widest_dtype_that_fits(model, granted_memory(recipe.cluster)) == dtype


def test_a_conversion_outlasts_a_refused_parity_check(tmp_path, journal, monkeypatch):
    spec = Spec(recipe=load_recipe("smoke"), out=tmp_path / "out", work=tmp_path / "work")
    spec.work.mkdir()
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    with pytest.raises(UserError, match="Give the job more memory"):
        convert.main(spec, journal)
    kept = written_at(spec.work / "checkpoint")

    monkeypatch.delenv("SLURM_MEM_PER_NODE")
    assert convert.main(spec, journal)["logprob_gap"] < 1e-4
    assert kept and written_at(spec.out) == kept
