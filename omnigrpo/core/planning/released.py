"""What the shipped recipes name on the hub, so that they can be planned offline."""

from omnigrpo.core.families.registry import FAMILIES, family_of

MODELS = {name: family_of(config) for family in FAMILIES for name, config in family.released_configs.items()}
TRAINING_ROWS = {  # about, where it is known
    "MMInstruction/Clevr_CoGenT_TrainA_70K_Complex": 70_000,
    "hiyouga/geometry3k": 2_100,
    "agentica-org/DeepScaleR-Preview-Dataset": 40_000,
}
DATA_SETS = (
    *TRAINING_ROWS,
    "MMInstruction/Clevr_CoGenT_ValA",
    "MMInstruction/Clevr_CoGenT_ValB",
    "OpenGVLab/MMPR-Tiny",
)
