"""Training through Megatron's own flex dispatcher, with only the deep_ep package stood in for."""

import importlib.util
import sys
from unittest import mock

from megatron.core.transformer.moe import fused_a2a, token_dispatcher

from omnigrpo.core.layers.moe import dispatchers as flex
from tests.support import deep_ep
from tests.support.rank_programs import train_steps

_ENTRY_POINTS = ("fused_dispatch", "fused_combine", "set_deepep_num_sms")
_ENTRY_POINTS += ("hybrid_ep_dispatch", "hybrid_ep_combine")


def train_with_deep_ep(*arguments, **keys):
    """Also returns the kinds of buffer that Megatron made. It looks for deep_ep as it is imported."""
    spec = importlib.util.spec_from_file_location("fused_a2a_again", fused_a2a.__file__)
    again = importlib.util.module_from_spec(spec)
    sys.modules["deep_ep"] = deep_ep
    try:
        spec.loader.exec_module(again)
    finally:
        del sys.modules["deep_ep"]
    entry_points = {name: getattr(again, name) for name in _ENTRY_POINTS}
    with mock.patch.multiple(token_dispatcher, **entry_points), mock.patch.object(flex, "fused_a2a", again):
        result = train_steps(*arguments, **keys)
    return result | {
        "buffers": [type(own).__name__ for own in (again._buffer, again._hybrid_ep_buffer) if own]
    }
