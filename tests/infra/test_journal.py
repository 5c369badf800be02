from PIL import Image

from omnigrpo.core.tracking import SampleRollout
from omnigrpo.infra.mlflow.run import samples_page


def curve(entries):
    return [(entry["step"], entry["metrics"]["reward"]) for entry in entries]


def test_steps_redone_after_a_kill_count_once(journal):
    for step in (1, 2, 3, 4):
        journal.log_metrics(step, {"reward": 0})
    with journal.entries_file.open("a") as file:
        file.write('{"step": 5, "metr')
    journal.begin_attempt()
    journal.begin_attempt()  # one that died before its first step
    journal.log_metrics(3, {"reward": 1})
    assert curve(journal.read_entries()[0]) == [(1, 0), (2, 0), (3, 1)]


def test_a_line_is_read_only_once_it_is_whole(journal):
    journal.entries_file.write_text('{"step": 1, "metrics": {"reward": 0}}\n{"step": 2, "met')
    first, offset = journal.read_entries()
    with journal.entries_file.open("a") as file:
        file.write('rics": {"reward": 1}}\n')
    assert (curve(first), curve(journal.read_entries(offset)[0])) == ([(1, 0)], [(2, 1)])


def test_samples_show_their_images_and_their_text_stays_text(journal):
    sample = SampleRollout(
        "7", "<image> How many?", "2", [Image.new("RGBA", (2000, 9))], ["<script>2"], [0.5]
    )
    journal.log_samples(1, [sample])
    page = samples_page(journal.read_entries()[0][0], journal.folder)
    assert page.count("data:image/jpeg;base64,") == 1
    assert "&lt;script&gt;2" in page
    assert "<script>" not in page
