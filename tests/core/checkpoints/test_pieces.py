"""Conversion in pieces, against conversion in one."""

import pytest

from omnigrpo.core.checkpoints import pieces
from omnigrpo.core.checkpoints.convert import convert, export
from omnigrpo.core.errors import UserError
from tests.core.checkpoints.test_transforms import in_fp8
from tests.support.models import HYBRID, OMNI, converted, hub_folder, same_bits, source, with_each_tensor
from tests.support.pieces import contents, written_at


def in_pieces(monkeypatch, values=50_000):
    monkeypatch.setattr(pieces, "PIECE_VALUES", values)


def interrupted(folder, out):
    """Convert until three pieces are finished."""

    def stop(done, _total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source(folder), out, on_progress=stop)


@pytest.mark.parametrize("kind", ["omni", "stacked experts", "block FP8", "our own"])
def test_many_pieces_hold_what_one_holds(kind, tmp_path, monkeypatch):
    folder = {
        "omni": lambda: hub_folder(OMNI),
        "stacked experts": lambda: hub_folder("random:tiny-gpt-oss"),
        "block FP8": lambda: in_fp8(tmp_path)[0],
        "our own": lambda: converted(HYBRID).folder,
    }[kind]()
    convert(source(folder), one := tmp_path / "one")
    in_pieces(monkeypatch, 100_000)
    convert(source(folder), many := tmp_path / "many")

    assert len(written_at(one)) == 1 and len(written_at(many)) > 2
    data = (many / f"__{number}_0.distcp" for number in range(len(written_at(many))))
    assert b"".join(file.read_bytes() for file in data) == (one / "__0_0.distcp").read_bytes()
    assert (many / "checkpoint.json").read_bytes() == (one / "checkpoint.json").read_bytes()
    for ours in (one, many):
        export(ours, ours / "exported")
    assert same_bits(one / "exported", many / "exported")


def test_a_model_of_one_piece_starts_no_worker(tmp_path):
    convert(source(hub_folder(HYBRID)), tmp_path, lambda *_: pytest.fail("it went through the map"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__1_0.distcp", lambda data: data[: len(data) // 2]),
        ("__1_0.distcp", lambda data: data[:-999] + bytes(999)),
        ("receipts/1.json", lambda data: data[: len(data) // 2]),
        ("receipts/1.json", lambda data: data.replace(b'"start": 0', b'"start": 1')),
    ],
    ids=["cut-data", "zeroed-data", "cut-receipt", "changed-receipt"],
)
def test_resuming_keeps_only_intact_pieces_and_gives_the_same_bytes(name, damage, tmp_path, monkeypatch):
    in_pieces(monkeypatch)
    convert(source(hub_folder(HYBRID)), tmp_path / "unbroken")
    interrupted(hub_folder(HYBRID), out := tmp_path / "resumed")
    (out / name).write_bytes(damage((out / name).read_bytes()))
    (out / "__3_0.distcp").write_bytes(b"half written")
    before = written_at(out)

    convert(source(hub_folder(HYBRID)), out)

    assert {name for name, _ in before.items() & written_at(out).items()} == {"__0_0.distcp", "__2_0.distcp"}
    assert contents(out) == contents(tmp_path / "unbroken")


def test_the_pieces_of_another_model_are_not_kept(tmp_path, monkeypatch):
    in_pieces(monkeypatch)
    interrupted(with_each_tensor(hub_folder(HYBRID), tmp_path, lambda _, tensor: -tensor), tmp_path / "ours")
    convert(source(hub_folder(HYBRID)), tmp_path / "ours")
    export(tmp_path / "ours", tmp_path / "hf")
    assert same_bits(hub_folder(HYBRID), tmp_path / "hf")


def test_fused_tensors_of_two_dtypes_are_refused_across_pieces(tmp_path, monkeypatch):
    in_pieces(monkeypatch, 1)
    folder = with_each_tensor(
        hub_folder(HYBRID), tmp_path, lambda name, it: it.float() if "k_proj" in name else it
    )
    with pytest.raises(UserError, match=r"linear_qkv\.weight differ in dtype"):
        convert(source(folder), tmp_path / "ours")
