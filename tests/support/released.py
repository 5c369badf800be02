"""Released models, as `plan` knows them offline."""

from omnigrpo.core.planning.released import MODELS

OMNI_30B = MODELS["nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16"]
# Overrides under which an Omni recipe samples with vLLM, and evaluates with whichever engine it samples with.
ON_VLLM = ["generation.engine=auto", "evaluate.engine=null"]
