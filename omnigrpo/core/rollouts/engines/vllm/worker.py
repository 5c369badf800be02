"""Adds refits to each vLLM worker. vLLM imports this by name before it builds the model."""

import functools
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import MLAAttention

from omnigrpo.core.rollouts.engines.vllm.load_tracker import LoadTracker
from omnigrpo.core.rollouts.engines.vllm.patches import patch_vllm, reset_layer_scales, sleep_unchecked

patch_vllm()

_NEVER_RUN = re.compile(r"sound_encoder\.|.*\.video_embedder\.")
_DERIVED = (".W_UV", ".W_UK_T")  # latent attention makes them from `kv_b_proj`


class RefitExtension:
    get_model: Callable[[], nn.Module]  # the worker's own
    _unwritten: set[str]

    def omnigrpo_start(self, has_weights: bool, shares_gpu: bool = False) -> None:
        if shares_gpu:
            self.sleep: Callable[..., None] = functools.partial(sleep_unchecked, self.sleep)
        model = self.get_model()
        waiting = () if has_weights else (name for name, _ in model.named_parameters())
        self._unwritten = {
            name for name in waiting if not (_NEVER_RUN.match(name) or name.endswith(_DERIVED))
        }
        self._unwritten -= set(reset_layer_scales(model))

    def omnigrpo_load(self, tensors: Sequence[tuple[str, Tensor]]) -> list[str]:
        """Load in place, and return the names that reached no parameter.

        vLLM's own `reload_weights` swaps parameters out while it loads, and leaves Omni's projector stale.
        """
        model = self.get_model()
        with LoadTracker(model, tensors) as tracker:
            model.load_weights(iter(tensors))  # type: ignore[operator]
        for name, _ in tensors:
            if name.endswith(".kv_b_proj.weight"):
                for layer in model.get_submodule(name.rsplit(".", 2)[0]).modules():
                    if isinstance(layer, MLAAttention):
                        layer.process_weights_after_loading(layer.kv_b_proj.weight.dtype)
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # NCCL's own streams reuse the tensors' memory as soon as it is freed
        self._unwritten -= tracker.written
        return [name for name, _ in tensors if name not in tracker.arrived]

    def omnigrpo_unwritten(self) -> list[str]:
        """List the parameters that still hold the random values of a dummy start."""
        return sorted(self._unwritten)
