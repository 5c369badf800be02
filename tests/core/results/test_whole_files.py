import pytest

from omnigrpo.core.results.files import write_whole, written_whole


def test_a_write_that_fails_leaves_the_old_text_and_nothing_else(tmp_path):
    write_whole(file := tmp_path / "state", "öld", durable=True)
    with pytest.raises(OSError, match="full"), written_whole(file) as partial:
        partial.write_text("half of the")
        raise OSError("The disk is full.")
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "öld")


def test_two_writers_at_once_do_not_mix(tmp_path):
    with written_whole(file := tmp_path / "state") as partial:
        partial.write_text("the slower")
        write_whole(file, "the quicker")
        assert file.read_text() == "the quicker"
    assert file.read_text() == "the slower"
