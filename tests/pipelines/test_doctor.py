"""The doctor's quick steps. tests/system/test_doctor.py has those that start a model."""

import socket
import threading

import pytest

from omnigrpo.core.models.random_configs import random_config
from omnigrpo.core.planning.dimensions import read_dimensions
from omnigrpo.core.planning.parameters import whole_model
from omnigrpo.core.planning.problems import fit_problems
from omnigrpo.core.planning.rehearsal import on_this_machines_cpus, shrunken_config, shrunken_recipe
from omnigrpo.core.planning.released import OMNI_30B
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows import check_commands
from omnigrpo.infra.services.service import free_port
from omnigrpo.pipelines.doctor import examination
from omnigrpo.pipelines.doctor.chart import Chart
from tests.support.doctor import doctor_spec


@pytest.mark.parametrize(
    ("name", "overrides", "model", "cpu_ranks"),
    [
        ("omni-clevr-1n8g", "", OMNI_30B, 8),
        ("omni-mmpr-4n8g", "", OMNI_30B, 16),
        ("omni-mmpr-4n8g", "train.parallel={tp: 2, cp: 2, pp: 8, ep: 4}", OMNI_30B, 32),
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
    model = read_dimensions(random_config(model)) if isinstance(model, str) else model
    real = load_recipe(name, [override for override in overrides.split(";") if override])
    for recipe in (real, on_this_machines_cpus(real)):
        small = read_dimensions(shrunken_config(recipe, model))
        assert fit_problems(shrunken_recipe(recipe), small, None) == []
        assert small.family == model.family and whole_model(small) < 10e6
        assert shrunken_recipe(recipe).train.parallel == real.train.parallel
    assert (recipe.cluster.runtime, recipe.trainer_ranks) == ("local", cpu_ranks)


def test_a_node_that_lacks_a_folder_is_named_and_nothing_is_started(ray_driver, journal, tmp_path):
    paths = {"OMNIGRPO_HOME": tmp_path, "the data": tmp_path / "unmounted"}
    spec = doctor_spec(tmp_path, paths=paths, mlflow=f"http://127.0.0.1:{free_port()}")
    checks = examination.main(spec, journal)["checks"]
    statuses = [(check["step"], check["status"]) for check in checks]
    assert statuses == [("placement", "ok"), ("storage", "failed"), ("mlflow", "warning")]
    assert socket.gethostname() in checks[1]["node"] and "does not share the data" in checks[1]["detail"]


def test_a_step_that_hangs_is_named(journal):
    def examine():
        with chart.step("quick", more_seconds=60):
            pass
        with chart.step("stuck"):
            released.wait()

    chart, released = Chart(journal, seconds=0.1), threading.Event()
    chart.nodes = ["node7"]
    chart.follow(examine)
    assert [str(check) for check in chart.checks[1:]] == ["stuck on node7: It did not end within 0.1 s."]
    released.set()


def test_a_recipe_with_problems_is_not_examined():
    values, _ = check_commands.doctor("smoke", ["train.parallel.ep=3"], on_cpus=True)
    assert (values["ok"], values["checks"]) == (False, []) and "ep (3)" in values["problems"][0]
