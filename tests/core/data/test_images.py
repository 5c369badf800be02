import numpy as np
import pytest
from PIL import Image

from omnigrpo.core.images import content_key, decode_image
from tests.support import data as sets
from tests.support.data import encoded, every_example, picture, prepared
from tests.support.models import OMNI, SMOLVLM, processor

# A black block in the top left corner of a white, upright picture.
UPRIGHT = np.full((48, 32, 3), 255, np.uint8)
UPRIGHT[:16, :16] = 0
INK = UPRIGHT[..., 0] == 0


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.fromarray(np.rot90(UPRIGHT)), "JPEG", exif=exif, quality=100)


def ink_on_transparent_black(mode):
    image = Image.new(mode, (32, 48))
    image.putalpha(Image.fromarray(INK).convert("L"))
    return encoded(image)


def palette(kind):
    image = Image.fromarray((~INK).astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 255, 0, 0])
    return encoded(image, kind, transparency=1)


ODD_FILES = {
    "rotated.jpg": rotated(),
    "rgba.png": ink_on_transparent_black("RGBA"),
    "grey-alpha.png": ink_on_transparent_black("LA"),
    "palette.png": palette("PNG"),
    "palette.gif": palette("GIF"),
    "cmyk.jpg": encoded(Image.fromarray(UPRIGHT).convert("CMYK"), "JPEG", quality=100),
    "16-bit.png": encoded(Image.fromarray(np.where(INK, 300, 65535).astype(np.uint16))),
    "16-bit-transparent.png": encoded(
        Image.fromarray(np.where(INK, 0, 700).astype(np.uint16)), transparency=700
    ),
    "float.tiff": encoded(Image.fromarray((~INK).astype(np.float32)), "TIFF"),
    "1-bit.png": encoded(Image.fromarray(~INK)),
}


@pytest.mark.parametrize("name", ODD_FILES)
def test_an_odd_image_comes_out_upright_in_rgb_on_white(name):
    image = decode_image(ODD_FILES[name])
    assert image.mode == "RGB"
    np.testing.assert_allclose(np.asarray(image).astype(int), UPRIGHT, atol=2)
    assert not image.getexif() and not image.has_transparency_data


@pytest.mark.parametrize("model", [OMNI, SMOLVLM])
def test_odd_images_reach_the_trainer_and_the_engine_as_the_same_pixels(model, tmp_path):
    rows = [
        {"image": sets.write(tmp_path / name, file).name, "question": name, "answer": 1}
        for name, file in ODD_FILES.items()
    ]
    data = prepared(sets.write(tmp_path / "rows.jsonl", sets.json_lines(rows)), tmp_path, model=model)
    plain = {"image": sets.write(tmp_path / "plain.png", encoded(Image.fromarray(UPRIGHT))).name}
    source = sets.write(tmp_path / "plain.jsonl", sets.json_lines([rows[0] | plain]))
    (expected,) = processor(model).encode(prepared(source, tmp_path, model=model).train[0]).media
    assert data.summary.kept == len(ODD_FILES)
    for example in every_example(data):
        (media,) = processor(model).encode(example).media
        np.testing.assert_allclose(np.asarray(media.image).astype(int), UPRIGHT, atol=2)
        np.testing.assert_allclose(media.pixels["pixel_values"], expected.pixels["pixel_values"], atol=0.06)


@pytest.mark.parametrize("model", [OMNI, SMOLVLM])
@pytest.mark.parametrize("size", [(2048, 9), (31, 639), (1, 1), (1, 300), (3, 1), (5000, 1)])
def test_a_very_thin_image_is_usable_or_dropped_with_its_reason(model, size, tmp_path):
    sets.write(tmp_path / "thin.png", sets.png(9, size))
    source = sets.own_json_lines(
        tmp_path, sets.facts(4), [{"image": "thin.png", "question": "?", "answer": "thin"}]
    )
    data = prepared(source, tmp_path, model=model)
    kept = [example for example in every_example(data) if example.answer == "thin"]
    assert data.summary.dropped == ({} if kept else {"image refused by the model": 1})
    for example in kept:
        prompt = processor(model).encode(example)
        assert len(prompt.token_ids) == processor(model).prompt_length(example.question, [size])
        assert prompt.media[0].token_count > 0 and 0 not in prompt.media[0].pixels["pixel_values"].shape


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_images_are_dropped_one_by_one_and_the_rest_decode(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for file in list(ODD_FILES.values()) * 20:
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[rng.integers(0, min(len(file), 200), 2)] = rng.integers(0, 256, 2)
        rows.append({"image": damaged.tobytes(), "question": "What?", "answer": "1"})
    sets.write_parquet(tmp_path / "rows.parquet", rows)
    data = prepared(tmp_path / "rows.parquet", tmp_path, limits={"faulty_share": 1, "megapixels": 1})
    assert data.summary.dropped["image unreadable"] > 50
    assert data.summary.kept + sum(data.summary.dropped.values()) == len(rows)
    assert {decode_image(example.images[0].data).mode for example in every_example(data)} == {"RGB"}


def test_the_key_follows_the_pixels_and_not_the_file():
    files = [
        encoded(picture(0)),
        encoded(picture(0), "BMP"),
        encoded(picture(0).convert("RGBA")),
        encoded(picture(1)),
    ]
    first, *same, other = (content_key(decode_image(file)) for file in files)
    assert same == [first, first] and other != first
