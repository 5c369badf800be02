"""Model families, and the Megatron model that they share."""

from omnigrpo.core.patching import hide_known_notices

hide_known_notices()  # here, because several are given as Megatron is imported
