"""The tutorial's commands work as written, with a tiny random model in place of the real one."""

from tests.support.command import omnigrpo
from tests.support.tutorial import follow_tutorial

SWAPS = [
    ("HuggingFaceTB/SmolVLM-256M-Instruct", "random:tiny-smolvlm"),
    ("  steps: 8", "  steps: 1"),
    # Each of vLLM's four starts would take half a minute.
    ("generation:\n", "generation:\n  engine: megatron\n"),
    ("omnigrpo ask ", "omnigrpo ask --set generation.engine=megatron "),
]


def test_the_tutorial_leads_from_images_to_a_published_model_that_answers(tmp_path):
    table, checks, run, ask, program = follow_tutorial(tmp_path, SWAPS)
    assert table.stdout.startswith("image,question,answer,dose_mg\nimages/000.png,")
    assert "system: You count pills for a pharmacy." in checks.stdout and "(right_dose 1," in checks.stdout
    assert "models:/pills/1" in run.stdout and "Score after      right_dose 0." in run.stdout
    assert "You count pills for a pharmacy." in (tmp_path / "project/ask.py").read_text()
    assert "Give a very brief answer." in (tmp_path / "project/ask.py").read_text()
    assert (tmp_path / "project/model/SHA256SUMS").is_file()
    (listed,) = omnigrpo(home := tmp_path / "home", "status", "--json").json["runs"]
    assert (listed["recipe"], listed["state"], listed["stages"]["train"]["state"]) == (
        "pills",
        "finished",
        "built",
    )
    log = omnigrpo(home, "logs", "pills", "--stage=train").stdout
    assert "step 1/1: 0 s left" in log and "x1b" not in log
    compared = omnigrpo(home, "compare", "pills", listed["id"], "--json").json["comparison"]
    assert (compared["metric"], compared["difference"], compared["p_value"]) == ("right_dose", 0, 1)
    assert not any(command.left_behind for command in (checks, run, ask, program))
