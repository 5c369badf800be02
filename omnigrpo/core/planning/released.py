"""What the shipped recipes name on the hub, so that they can be planned offline."""

from omnigrpo.core.layers.flops import TowerShape
from omnigrpo.core.layers.spec import LanguageShape, MambaShape, MoeShape
from omnigrpo.core.planning.dimensions import Dimensions, Vision

OMNI_30B = Dimensions(
    family="Nemotron Omni",
    language=LanguageShape(
        pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
        hidden=2688,
        vocab=131072,
        heads=32,
        kv_heads=2,
        head_dim=128,
        mlp_width=1856,
        gated_mlp=False,
        norm_eps=1e-5,
        mamba=MambaShape(heads=64, head_dim=64, groups=8, state_dim=128),
        moe=MoeShape(experts=128, top_k=6, width=1856, shared_width=3712, scale=2.5),
    ),
    longest_context=262144,
    vision=Vision(
        TowerShape(
            layers=32,
            width=1280,
            mlp_width=5120,
            patch_inputs=768,
            patches_per_token=4,
            projector=(20480, 2688),
            prefix_tokens=10,
        ),
        positions=128 * 128,
        least_tokens=256,
        most_tokens=3328,
    ),
    carried=624_000_000,  # the sound tower
)

MODELS = {"nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16": OMNI_30B}
DATA_SETS = (
    "MMInstruction/Clevr_CoGenT_TrainA_70K_Complex",
    "MMInstruction/Clevr_CoGenT_ValA",
    "MMInstruction/Clevr_CoGenT_ValB",
    "OpenGVLab/MMPR-Tiny",
)
