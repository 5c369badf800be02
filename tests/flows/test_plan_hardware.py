"""`omnigrpo plan` on every GPU of the table."""

import re
import shutil
from pathlib import Path

import pytest

from omnigrpo.core.families.registry import family_of
from omnigrpo.core.hardware import GPUS
from omnigrpo.core.planning.capabilities import rounding_warnings
from omnigrpo.core.planning.released import MODELS
from omnigrpo.core.planning.tiny_recipe import shrunken_config
from omnigrpo.core.recipes.loading import SHIPPED, load_recipe, shipped_recipes
from omnigrpo.core.verification.card import read_card
from omnigrpo.core.verification.checkout import CARDS, Checkout
from omnigrpo.flows.cli import checks
from omnigrpo.tasks.preflight import review
from omnigrpo.tasks.preflight.findings import Findings
from omnigrpo.tasks.preflight.task import reward_findings
from tests.support.plans import CLEVR, MMPR, as_shipped, plan, without_probes  # noqa: F401
from tests.support.released import OMNI_30B

RECIPES = {CLEVR: 8, MMPR: 32, "omni-mmpr-32k-4n8g": 32}
BLACKWELL = ("B200", "B300", "GB200", "GB300")
NATIVE = {"bf16": GPUS, "fp8": ("H100", "H200", *BLACKWELL), "mxfp8": BLACKWELL, "nvfp4": BLACKWELL}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", RECIPES)
def test_every_precision_fits_natively_or_is_refused_until_emulated(name, gpu):
    for precision, native in NATIVE.items():
        limits = "train.watchdog.tmpe=3 train.mismatch.limit=6"
        found = plan(name, chosen := f"cluster.gpu={gpu} train.precision={precision} {limits}")
        if gpu not in native:
            assert len(found["problems"]) == 1 and f"or later, not {gpu}" in found["problems"][0]
            found = plan(name, f"{chosen} train.emulate_precision=true")
            assert any("is emulated" in note for note in found["notes"])
        assert (found["problems"], found["gpus"]) == ([], RECIPES[name]), precision
        assert found["needed_gib_per_gpu"] < found["gpu_gib"] == GPUS[gpu].memory_gib
        assert {len(devices) for devices in found["nodes"].values()} == {GPUS[gpu].gpus_per_node}
        if "train.recompute=false" in found["preset"]:
            assert found["warnings"] == []  # not even for rows of large images


@pytest.mark.parametrize("name", [it for it in shipped_recipes() if it.endswith(("-math", "-geo3k"))])
def test_the_other_recipes_fit_each_gpu_in_each_precision_that_it_has(name, monkeypatch):
    model = MODELS[load_recipe(name).model.source]
    monkeypatch.setattr(review, "_run_probes", lambda *_: Findings(model=model))
    for precision, native in NATIVE.items():
        for gpu in native:
            found = as_shipped(name, f"cluster.gpu={gpu} train.precision={precision}")
            assert found["problems"] == [], (gpu, precision)
            assert not any("save_seconds" in warning for warning in found["warnings"])


@pytest.mark.parametrize(
    ("name", "overrides", "kind", "text"),
    [
        (
            "qwen3-30b-a3b",
            "cluster.gpu=A100 cluster.slurm.save_seconds=600",
            "warnings",
            "save_seconds is 600",
        ),
        ("qwen3-30b-a3b", "cluster.image=/own.sqsh", "notes", "hybridep needs DeepEP in cluster.image"),
        ("gpt-oss-120b", "", "notes", "Router replay is off"),
        ("gpt-oss-120b", "train.precision=fp8 train.lora.rank=16", "notes", "LoRA trains faster in bf16"),
    ],
)
def test_what_a_maths_recipe_would_not_show_is_said(name, overrides, kind, text, monkeypatch):
    model = MODELS[load_recipe(f"{name}-math").model.source]
    monkeypatch.setattr(review, "_run_probes", lambda *_: Findings(model=model))
    assert text in " ".join(as_shipped(f"{name}-math", overrides)[kind])
    assert text not in " ".join(as_shipped(f"{name}-math", "generation.engine=megatron")[kind])


def test_think_tags_are_not_for_a_model_that_thinks_in_a_channel():
    recipe = load_recipe("gpt-oss-120b-math", ["rewards.think=true"])
    assert "Set rewards.think to false" in reward_findings(recipe, MODELS[recipe.model.source]).warnings[0]
    assert reward_findings(recipe, OMNI_30B).warnings == []


def test_no_cards_command_is_stopped_by_the_rounding_that_it_verifies():
    for file in (Checkout().root / CARDS).glob("*.yaml"):
        for name, setup in read_card(file).setups.items():
            if not setup.library_only:
                recipe = load_recipe(setup.recipe, setup.overrides)
                assert [*rounding_warnings(recipe)] == [], (file.name, name)


@pytest.mark.parametrize(
    ("overrides", "gpus", "stages"),
    [
        ("cluster.gpu=H200", 128, 8),
        ("cluster.gpu=B200", 64, 4),
        ("cluster.gpu=B200 train.precision=mxfp8", 64, 4),
        ("cluster.gpu=GB300 train.precision=nvfp4", 64, 4),
        ("cluster.gpu=B200 cluster.nodes=16", 128, 8),
        ("cluster.gpu=B200 cluster.nodes=8", 64, 4),
        ("cluster.gpu=GB300 cluster.nodes=16 train.parallel.ep=8", 64, 4),
        ("cluster.gpu=B200 train.parallel.ep=8", 128, 8),
    ],
)
def test_larger_gpus_get_fewer_nodes_unless_the_layout_is_the_users(overrides, gpus, stages):
    recipe = load_recipe("qwen3-235b-a22b-math", overrides.split())
    assert (recipe.trainer_ranks, recipe.train.parallel.pp) == (gpus, stages)


@pytest.mark.parametrize(
    ("name", "overrides", "dispatcher"),
    [
        ("qwen3-30b-a3b", "cluster.gpu=B200", "hybridep"),
        ("qwen3-30b-a3b", "train.parallel.ep=16 train.parallel.pp=1", "deepep"),
        ("qwen3-30b-a3b", "train.precision=fp32", "alltoall"),
        ("deepseek-v3", "cluster.gpu=B200", "deepep"),
        ("deepseek-v3", "cluster.gpu=GB200", "hybridep"),
        ("deepseek-v3", "cluster.gpu=GB200 train.parallel.ep=128 train.parallel.pp=4", "alltoall"),
        ("deepseek-v3", "cluster.gpu=GB200 train.dispatcher=alltoall", "alltoall"),
        ("gpt-oss-120b", "cluster.gpu=GB200", "alltoall"),
    ],
)
def test_a_recipe_with_a_flex_dispatcher_gets_one_that_reaches_its_experts(name, overrides, dispatcher):
    assert load_recipe(f"{name}-math", overrides.split()).train.dispatcher == dispatcher


@pytest.mark.parametrize(
    "cluster", ["cluster.gpu=GB300 cluster.nodes=18", "cluster.gpu=B200 cluster.nodes=24"]
)
def test_deepseek_gets_a_layout_for_any_number_of_nodes_that_holds_it(cluster, monkeypatch):
    monkeypatch.setattr(review, "_run_probes", lambda *_: Findings(model=MODELS["deepseek-ai/DeepSeek-V3"]))
    found = as_shipped("deepseek-v3-math", cluster)
    assert not found["ok"] and not found["lora_suggestion"]
    mended = as_shipped("deepseek-v3-math", " ".join([cluster, *found["suggestion"]]))
    assert mended["ok"] and mended["gpus"] == found["gpus"]


def test_deepseek_cannot_be_evaluated_on_one_node(monkeypatch):
    monkeypatch.setattr(review, "_run_probes", lambda *_: Findings(model=MODELS["deepseek-ai/DeepSeek-V3"]))
    (problem,) = as_shipped("deepseek-v3-math", "evaluate.across_nodes=false")["problems"]
    assert "unless you set evaluate.across_nodes" in problem


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("cluster.gpu=GB200 train.dispatcher=deepep", "deepep does not run on GB200"),
        ("cluster.gpu=GB300 train.dispatcher=deepep", "Set train.dispatcher to alltoall or hybridep"),
        ("cluster.nodes=8 cluster.gpus_per_node=4 train.dispatcher=deepep", "crosses only nodes of 8"),
        ("cluster.gpu=B300 train.dispatcher=hybridep train.precision=fp32", "carries bf16"),
        ("cluster.gpus_per_node=0 cluster.cpu_ranks=16 train.dispatcher=hybridep", "does not run on CPUs"),
        ("cluster.gpus_per_node=0 cluster.cpu_ranks=16 train.precision=fp8", "or later, not CPUs"),
    ],
)
def test_what_the_hardware_lacks_is_refused(overrides, cause):
    (problem,) = plan(MMPR, overrides)["problems"]
    assert cause in problem


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("train.dispatcher=deepep cluster.image=own", None),
        ("train.dispatcher=hybridep cluster.image=own cluster.gpu=GB200", None),
        ("train.dispatcher=hybridep cluster.image=own", "ep (16) leaves an NVLink domain"),
        ("cluster.nodes=8 cluster.gpus_per_node=4", "train.parallel.tp (8), every layer's sums cross"),
        ("train.dispatcher=deepep", "the default image lacks it"),
        ("train.precision=fp8", "set train.watchdog.tmpe to 1.4"),
        ("train.precision=fp8 train.watchdog.tmpe=1.4", None),
        ("train.precision=nvfp4 cluster.gpu=B200 train.watchdog.tmpe=3", "set train.mismatch.limit to 6"),
        ("train.precision=mxfp8 cluster.gpu=null cluster.runtime=ray", "can run mxfp8 was not judged"),
    ],
)
def test_what_may_be_lacking_is_a_warning(overrides, warning):
    found = plan(MMPR, overrides)
    assert found["ok"] and (warning in " ".join(found["warnings"]) if warning else not found["warnings"])


def test_this_machines_gpus_and_packages_are_judged(tmp_path, monkeypatch):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '81559, NVIDIA H100 80GB HBM3'\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS")
    found = plan(
        CLEVR, "cluster.gpu=null cluster.runtime=local train.precision=nvfp4 train.dispatcher=deepep"
    )
    assert "or later, not H100" in found["problems"][0] and found["gpu_gib"] == 81559 / 1024
    assert "deep_ep is not installed" in found["missing_here"][0]


@pytest.mark.parametrize("gpu", ["null", "A100", "H200"])
def test_any_card_is_planned_by_its_memory(gpu):
    card = f"cluster.gpu={gpu} cluster.gpu_memory_gib=44"
    found = plan(CLEVR, card)
    assert (found["ok"], found["gpu_gib"], found["preset"]) == (False, 44, [])
    assert "and a GPU has 44." in found["problems"][0]
    mended = plan(CLEVR, " ".join([card, *found["suggestion"]]))
    assert mended["ok"] and mended["needed_gib_per_gpu"] < 44


def test_a_need_that_no_card_meets_is_refused_though_no_card_is_named():
    unnamed = "cluster.gpu=null cluster.runtime=ray"
    found = plan(CLEVR, f"{unnamed} cluster.gpus_per_node=1 train.parallel={{}} generation.tp=1")
    assert not found["ok"] and found["needed_gib_per_gpu"] > 380 and found["suggestion"] == []
    assert "does not fit" in found["problems"][0] and "largest known GPU, GB300" in found["problems"][0]
    assert "vLLM needs" in plan(CLEVR, f"{unnamed} generation.gpu_memory_fraction=0.02")["problems"][0]
    assert plan(CLEVR, unnamed)["ok"]


@pytest.fixture
def with_gpus(monkeypatch):
    def show(count):
        monkeypatch.setattr(review, "visible_gpus", lambda: list(map(str, range(count))))

    return show


def test_the_memory_of_ranks_that_share_a_gpu_adds_up(with_gpus):
    own = plan(CLEVR)["phases"]["train"]
    for gpus in (1, 3, 8):
        with_gpus(gpus)
        found = plan(CLEVR, "cluster.share_gpus=true")
        assert found["phases"]["train"]["total"] == pytest.approx(-(-8 // gpus) * own["total"], abs=0.1)
        assert ["share a GPU" in problem for problem in found["problems"]] == [True] * (gpus < 8)


@pytest.mark.parametrize(
    "layout",
    ["", "generation.engine=megatron", "generation.colocated=false cluster.gpus_per_node=16"],
)
def test_a_shrunken_model_may_share_one_gpu(layout, with_gpus, monkeypatch):
    small = family_of(shrunken_config(load_recipe(CLEVR), OMNI_30B))
    monkeypatch.setattr(review, "_run_probes", lambda *_: Findings(model=small))
    with_gpus(1)
    shared = "cluster.share_gpus=true generation.gpu_memory_fraction=0.05 model.context=1024"
    shared += f" generation.max_new_tokens=32 train.row_tokens=2048 {layout}"
    found = plan(CLEVR, shared)
    assert found["problems"] == [] and ("engine" in found["phases"]["train"]) == ("colocated" in layout)
    assert "share a GPU" in " ".join(plan(CLEVR, f"{shared} cluster.gpu_memory_gib=12")["problems"])


def test_a_users_own_file_is_told_how_to_move_to_a_rack(tmp_path):
    own = shutil.copy(SHIPPED / f"{CLEVR}.yaml", tmp_path)
    (problem,) = plan(own, "cluster.gpu=GB200")["problems"]
    assert plan(own, " ".join(["cluster.gpu=GB200", *re.findall(r"--set (\S+)", problem)]))["ok"]


def test_padding_and_what_stays_in_bf16_are_reported():
    values, text = checks.plan(CLEVR, ["train.precision=fp8"])
    assert "Kept in bf16: the first and last layers" in values["notes"][0]
    assert "Mamba's input projection is 1288 x 2688" in text and "1296 x 2688" in values["notes"][1]
    assert len(as_shipped(MMPR, "train.precision=fp8 train.parallel.tp=4")["notes"]) == 1
    assert as_shipped(CLEVR)["notes"] == []
    # 31.6 B parameters, less the two tables and the outer layers, with their transposes, on eight ranks.
    assert values["phases"]["train"]["quantised"] == pytest.approx(2 * 29.5e9 / 8 / 2**30, rel=0.01)


def test_the_disk_that_is_reported_is_the_disk_that_is_missed(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    text = " ".join(checks.plan(CLEVR, [])[1].split())
    assert re.search(r"Peak disk (\S+) GiB", text)[1] == re.search(r"The run needs (\S+) GiB", text)[1]


def test_the_docs_table_is_the_codes():
    page = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
    for gpu in GPUS.values():
        rates = [
            f"{gpu.peak_tflops.get(name, '–')}{'*' * (name in gpu.unverified)}"
            for name in ("bf16", "fp8", "fp4")
        ]
        cells = [gpu.name, gpu.memory_gib, gpu.memory_gb_per_s, *rates, gpu.gpus_per_node, gpu.nvlink_domain]
        cells += [", ".join(gpu.formats) or "none", ", ".join(gpu.dispatchers), "yes" if gpu.nvls else "no"]
        assert f"| {' | '.join(map(str, cells))} |" in page
