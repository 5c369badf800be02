import inspect
import json
import shutil

import pytest

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import ParallelSettings
from tests.support.models import HYBRID, converted, hub_folder, new_trainer, recorded_groups


def resolve(source):
    return resolve_model(ModelSettings(source=str(source)))


def test_a_hub_model_is_pinned_to_its_commit():
    source = resolve_model(ModelSettings())
    assert len(source.settings.revision) == 40
    assert resolve_model(source.settings).identity == source.identity


def test_a_folders_identity_follows_its_content_and_not_its_place(tmp_path):
    copy = shutil.copytree(hub_folder(HYBRID), tmp_path / "copy")
    assert resolve(copy).identity == resolve(hub_folder(HYBRID)).identity
    with (copy / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"!!")
    assert resolve(copy).identity != resolve(hub_folder(HYBRID)).identity


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "Cannot read"),
        ({"model_type": "gpt2"}, "not supported"),
        ({"model_type": "idefics3"}, "lacks model"),
    ],
)
def test_a_folder_that_is_no_supported_model_is_refused(config, message, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        resolve(tmp_path)


@pytest.mark.parametrize("source", ["./nowhere", "nowhere", "random:huge"])
def test_a_name_of_nothing_is_refused(source):
    with pytest.raises(UserError, match=source):
        resolve(source).identity  # noqa: B018


def test_a_config_that_our_layers_would_get_wrong_is_refused():
    with pytest.raises(UserError, match="norm_topk_prob"):
        family_of(random_config("tiny-nemotron-h") | {"norm_topk_prob": False}).language  # noqa: B018


def test_a_tied_output_layer_trains_as_transformers_computes_it(tmp_path):
    name = str(write_random_model(random_config("tiny-smolvlm") | {"tie_word_embeddings": True}, tmp_path))
    assert new_trainer(converted(name)).train(recorded_groups(name), 1)["tmpe"] < 1.001


def test_every_problem_of_a_layout_is_listed():
    problems = family_of(random_config("tiny-smolvlm")).language.layout_problems(
        ParallelSettings(tp=2, ep=2), ranks=3
    )
    for named in ("the trainer's ranks (3)", "attention heads (9)", "KV heads (3)", "no experts"):
        assert any(named in problem for problem in problems)


def test_mtp_with_context_parallelism_is_refused():
    mtp = {"num_nextn_predict_layers": 1}
    text_only = family_of(random_config("tiny-nemotron-h") | mtp)
    text_only.check_layout(ParallelSettings(tp=2), ranks=2)
    omni = random_config("tiny-omni")
    omni["text_config"] |= mtp
    with pytest.raises(UserError, match="MTP"):
        text_only.check_layout(ParallelSettings(cp=2), ranks=2)
    with pytest.raises(UserError, match="MTP"):
        family_of(omni)


@pytest.mark.parametrize("name", ["omni-clevr-1n8g", "omni-mmpr-4n8g"])
def test_the_shipped_layouts_suit_omnis_real_widths(name):
    recipe, config = load_recipe(name, []), random_config("omni-slice")
    config["text_config"]["n_routed_experts"] = 128
    assert family_of(config).language.layout_problems(recipe.train.parallel, recipe.trainer_ranks) == []


def test_megatron_still_needs_each_patch():
    """When one of these fails, upstream has changed: look at the patch again, or remove it."""
    from megatron.core import parallel_state
    from megatron.core.optimizer import clip_grads, distrib_optimizer
    from megatron.core.ssm import mamba_mixer
    from megatron.core.tensor_parallel import layers, random

    for module, text in [
        (parallel_state, "group = torch.distributed.new_group(**kwargs)"),
        (mamba_mixer, "if not HAVE_MAMBA_SSM:"),
        (mamba_mixer, "self.norm = ExtendedRMSNorm("),
        (layers, "device=torch.cuda.current_device()"),
        (random, "torch.cuda.manual_seed(seed)"),
        (distrib_optimizer, "torch.cuda.FloatTensor"),
        (layers, "fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32("),
        (clip_grads, "l2_norm_impl = local_multi_tensor_l2_norm"),
    ]:
        assert text in inspect.getsource(module)
