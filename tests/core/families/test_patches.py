"""What the patches to Megatron must leave alone, in a process that has used torch for nothing else."""

import subprocess
import sys

PROGRAM = """
import torch
from omnigrpo.core.model.patches import patch_megatron

patch_megatron()
with torch.device("meta"):
    print(torch.empty(1).device, torch.zeros(1).device, torch.tensor([1]).device, torch.ones(1).device)
"""


def test_a_default_device_still_reaches_every_kind_of_tensor():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()[-4:] == ["meta"] * 4
