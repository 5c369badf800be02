"""An output layer that is tied to the embedding may be saved under either name, or under both."""

import torch

from omnigrpo.core.checkpoints.hf_folder import HubWeights
from omnigrpo.core.checkpoints.native_names import RenamedWeights
from omnigrpo.core.models.family import Family
from omnigrpo.core.models.registry import family_of, text_config


def hub_weights(weights: HubWeights, family: Family) -> RenamedWeights:
    """Return the tensors under their hub names, with a tied one only as the embedding."""
    named, names = RenamedWeights(weights, family.native_renames()), family.names
    if family.language.tied_head and names.head in named.shapes and not _has_own_head(named, family):
        named.move(names.head, names.embedding)
    return named


def untied_if_different(weights: HubWeights, family: Family) -> Family:
    """Untie a head that was saved with values of its own, as transformers and vLLM do."""
    named = RenamedWeights(weights, family.native_renames())
    if not (family.language.tied_head and _has_own_head(named, family)):
        return family
    config = family.portable_config()
    config["tie_word_embeddings"] = text_config(config)["tie_word_embeddings"] = False
    return family_of(config)


def _has_own_head(named: RenamedWeights, family: Family) -> bool:
    both = (family.names.head, family.names.embedding)
    return all(name in named.shapes for name in both) and not torch.equal(*map(named.read, both))
