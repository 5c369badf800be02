"""The doctor's quick steps. tests/system/test_doctor.py has those that start a model."""

import socket
import threading
from dataclasses import replace

import pytest

from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.planning.parameters import whole_model
from omnigrpo.core.planning.placement import lay_out
from omnigrpo.core.planning.problems import fit_problems
from omnigrpo.core.planning.tiny_recipe import (
    on_one_gpu,
    on_this_machines_cpus,
    shrunken_config,
    shrunken_recipe,
)
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.cli import checks as commands
from omnigrpo.infra.services.service import free_port
from omnigrpo.pipelines.doctor.checks import tmpe_limit
from omnigrpo.pipelines.doctor.links import LinkMeasurement, judge, transports_in
from omnigrpo.pipelines.doctor.main import main
from omnigrpo.pipelines.doctor.report import DoctorReport
from tests.support.doctor import doctor_spec
from tests.support.released import OMNI_30B


@pytest.mark.parametrize(
    ("name", "overrides", "model", "cpu_ranks"),
    [
        ("omni-clevr-1n8g", "", OMNI_30B, 8),
        ("omni-mmpr-4n8g", "", OMNI_30B, 8),
        ("omni-mmpr-4n8g", "train.parallel={tp: 2, cp: 2, pp: 8, ep: 4}", OMNI_30B, 8),
        ("omni-mmpr-4n8g", "train.parallel={tp: 2, ep: 2}", OMNI_30B, 4),
        (
            "omni-clevr-1n8g",
            "generation.tp=3;train.parallel={tp: 3, pp: 3};cluster.gpus_per_node=9",
            "tiny-smolvlm",
            9,
        ),
    ],
)
def test_the_shrunken_model_takes_the_recipes_layout(name, overrides, model, cpu_ranks):
    model = family_of(random_config(model)) if isinstance(model, str) else model
    real = load_recipe(name, [override for override in overrides.split(";") if override])
    for recipe in (real, on_one_gpu(real), on_this_machines_cpus(real)):
        small = family_of(shrunken_config(recipe, model))
        assert fit_problems(shrunken_recipe(recipe), small, None) == []
        assert small.name == model.name
        assert shrunken_recipe(recipe).train.parallel == recipe.train.parallel
        is_cut = not recipe.cluster.gpus_per_node and on_one_gpu(real).trainer_ranks > cpu_ranks
        assert (recipe.train.parallel != real.train.parallel) == is_cut
    assert (recipe.cluster.runtime, recipe.trainer_ranks) == ("local", cpu_ranks)
    assert whole_model(small) < 10e6


@pytest.mark.parametrize(
    "model", [OMNI_30B, family_of(random_config("tiny-smolvlm"))], ids=["omni", "smolvlm"]
)
def test_on_gpus_only_the_counts_of_layers_experts_and_tokens_shrink(model):
    small = family_of(shrunken_config(on_one_gpu(load_recipe("omni-clevr-1n8g")), model))
    real, ours = model.language, small.language
    assert replace(ours, layers=real.layers, vocab=real.vocab) == real
    assert {replace(it, experts=128) if it.has_experts else it for it in ours.kinds} == set(real.kinds)
    assert (real.vocab - ours.vocab) % (128 * 8) == 0 and set(ours.pattern) == set(real.pattern)
    assert replace(small.tower, layers=model.tower.layers) == model.tower
    assert whole_model(small) < 0.6e9


@pytest.mark.parametrize(
    ("name", "overrides", "ranks", "replicas"),
    [
        ("omni-clevr-1n8g", [], 8, [8]),
        ("omni-mmpr-4n8g", ["train.parallel={tp: 2, ep: 2}"], 4, [2, 2]),
        ("omni-clevr-1n8g", ["train.parallel={tp: 1, ep: 1}"], 8, [8]),
        ("omni-mmpr-4n8g", ["generation.colocated=false", "generation.replicas=8"], 16, [2, 2]),
    ],
)
def test_one_gpu_holds_the_recipes_own_layout_engine_and_precision(name, overrides, ranks, replicas):
    real = load_recipe(name, ["generation.engine=vllm", "train.precision=fp8", *overrides])
    recipe = on_one_gpu(real)
    layout = lay_out(recipe)
    assert (len(layout.trainer.places), [len(own.places) for own in layout.replicas]) == (ranks, replicas)
    assert (recipe.train.parallel, recipe.train.precision) == (real.train.parallel, "fp8")
    assert (recipe.cluster.runtime, recipe.cluster.nodes, recipe.cluster.share_gpus) == ("local", 1, True)


def test_one_gpu_on_a_machine_without_one_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    values, _ = commands.doctor("smoke", one_gpu=True)
    assert not values["ok"] and "needs 1 GPU, and this machine shows 0" in values["problems"][0]


@pytest.mark.parametrize(
    ("ending", "asked", "status", "shown"),
    [
        ("0[0] -> 1[1] via P2P/CUMEM/read", False, "ok", "P2P"),
        ("0[0] -> 1[1] via SHM/direct/direct", False, "ok", "SHM"),
        ("0[0] -> 8[0] [send] via NET/IB/0/GDRDMA", False, "ok", "NET/IB"),
        ("8[0] -> 0[0] [receive] via NET/AWS Libfabric/0/GDRDMA", False, "ok", "NET/AWS Libfabric"),
        ("0[0] -> 8[0] [send] via NET/Socket/0", False, "warning", "NET/Socket"),
        ("0[0] -> 8[0] [send] via NET/Socket/0", True, "ok", "NET/Socket"),
    ],
)
def test_a_link_is_named_by_nccls_log_and_unasked_tcp_is_a_warning(ending, asked, status, shown):
    log = f"a:1:2 [0] NCCL INFO NET/Socket : Using [0]eth0\na:1:2 [0] NCCL INFO Channel 00/0 : {ending}\n"
    links = [LinkMeasurement(set(), 40.0), LinkMeasurement(transports_in(log), 2.5, asked)]
    check = judge("ep, 16 ranks", links, ["near", "far"])
    assert check.detail.startswith(f"ep, 16 ranks: {shown}, 2.5 GB/s")
    assert (check.status, check.node) == (status, "far" if status == "warning" else None)


def test_a_node_that_lacks_a_folder_is_named_and_nothing_is_started(ray_driver, journal, tmp_path):
    paths = {"OMNIGRPO_HOME": tmp_path, "the data": tmp_path / "unmounted"}
    spec = doctor_spec(tmp_path, paths=paths, mlflow=f"http://127.0.0.1:{free_port()}")
    checks = main(spec, journal)["checks"]
    statuses = [(check["step"], check["status"]) for check in checks]
    assert statuses == [("placement", "ok"), ("storage", "failed"), ("mlflow", "warning")]
    assert socket.gethostname() in checks[1]["node"] and "does not share the data" in checks[1]["detail"]


def test_a_step_that_hangs_is_named(journal):
    def steps():
        with report.step("quick", more_seconds=60):
            pass
        with report.step("stuck"):
            released.wait()

    report, released = DoctorReport(journal, seconds=0.1), threading.Event()
    report.nodes = ["node7"]
    report.run(steps)
    assert [str(check) for check in report.checks[1:]] == ["stuck on node7: It did not end within 0.1 s."]
    released.set()


def test_a_recipe_with_problems_is_not_checked_on_the_cluster():
    values, _ = commands.doctor("smoke", cpu=True, overrides=["train.parallel.ep=3"])
    assert (values["ok"], values["checks"]) == (False, []) and "ep (3)" in values["problems"][0]


def test_the_limits_on_tmpe_are_the_manuals():
    limits = {"fp32": 1.01, "bf16": 1.1, "fp8": 1.4, "mxfp8": 1.4, "nvfp4": 2}
    recipes = {it: load_recipe("omni-clevr-1n8g", [f"train.precision={it}"]) for it in limits}
    assert {it: tmpe_limit(recipe) for it, recipe in recipes.items()} == limits
