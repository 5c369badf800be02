"""The kinds of layer, a package each: `spec` describes one with no torch, and `module` runs it."""

from omnigrpo.core.patching import hide_known_notices

hide_known_notices()  # here, because several are given as Megatron is imported
