"""The tutorial's commands work as written, with a tiny random model in place of the real one."""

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
    assert not any(command.left_behind for command in (checks, run, ask, program))
