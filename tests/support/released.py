"""Released models, as `plan` knows them offline."""

from omnigrpo.core.planning.released import MODELS

OMNI_30B = MODELS["nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16"]
