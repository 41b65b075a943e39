"""PIL's images."""

import io
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import trpc
from trpc._codec import tags
from trpc._codec.copying import copy_result

from .trips import encode, refusal_of, seeded, trip


def noise(mode, size=(9, 5), seed=0):
    length = len(Image.new(mode, size).tobytes())
    return Image.frombytes(mode, size, random.Random(seed).randbytes(length))


def reopened(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return Image.open(file)


@pytest.mark.parametrize("mode", Image.MODES)
@seeded(15)
@given(
    size=st.tuples(st.integers(0, 90), st.integers(0, 90)),
    colours=st.integers(0, 256),
    palette_mode=st.sampled_from(["RGB", "RGBA"]),
    info=st.sampled_from([{}, {"transparency": 0}, {"dpi": (72, 72.5), "icc_profile": b"\0"}]),
)
def test_an_image_of_any_mode_arrives_the_same(mode, size, colours, palette_mode, info):
    image = noise(mode, size, colours)
    if mode in ("P", "PA") and colours:
        image.putpalette(random.Random(0).randbytes(colours * len(palette_mode)), palette_mode)
    image.info = info
    arrived = trip(image)
    assert arrived == image
    assert arrived.getpalette(None) == image.getpalette(None)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"dpi": (300, 300)}),
        ("RGB", "TIFF", {"dpi": (72, 72)}),
        ("I;16", "PNG", {}),
        ("RGBA", "WEBP", {}),
        ("P", "PNG", {"transparency": 1}),
        ("P", "PNG", {"transparency": b"\0\x80"}),
        ("P", "GIF", {"transparency": 1}),
        ("P", "BMP", {}),
    ],
)
def test_a_file_that_is_not_read_yet_arrives_as_a_plain_image(mode, format, options):
    image = noise("RGB").quantize(8) if mode == "P" else noise(mode)
    with reopened(image, format, **options) as opened:
        arrived = trip(opened)
        assert (arrived, arrived.format) == (opened.copy(), format)
        assert arrived.convert("RGBA").tobytes() == opened.convert("RGBA").tobytes()


def test_a_files_international_text_arrives():
    (texts := PngImagePlugin.PngInfo()).add_itxt("title", "été", "fr", "titre")
    with reopened(noise("L"), "PNG", pnginfo=texts) as opened:
        title = trip(opened).info["title"]
    assert (title, title.lang, title.tkey) == ("été", "fr", "titre")


@pytest.mark.parametrize("move", [trip, copy_result])
def test_an_image_is_writable_and_does_not_share_the_senders_memory(move):
    pixels = np.zeros((200, 200), np.uint8)
    arrived = move(Image.fromarray(pixels))
    pixels += 9
    arrived.load()[0, 0] = 1
    assert arrived.getextrema() == (0, 1)


def test_an_animation_is_refused_and_one_of_its_frames_is_not():
    with reopened(noise("L"), "GIF", save_all=True, append_images=[noise("L", seed=1)]) as opened:
        with pytest.raises(trpc.RPCEncodeError, match=r"several frames.*\.copy\(\)"):
            encode(opened)
        opened.seek(1)
        assert trip(opened.copy()) == opened.copy()


def test_a_file_that_was_closed_before_it_was_read_is_refused():
    (opened := reopened(noise("L"), "PNG")).close()
    with pytest.raises(trpc.RPCEncodeError, match=r"\.load\(\)"):
        encode(opened)


@pytest.mark.parametrize(
    ("width", "height", "pixels", "reason"),
    [
        (2**15, 2**15, b"\0", "disagree"),
        (0, 2**30, b"", "no pixels"),
        (-1, -1, b"\0", "ValueError"),
    ],
)
def test_an_image_is_no_larger_than_the_pixels_that_were_sent(width, height, pixels, reason):
    assert reason in refusal_of(tags.IMAGE, "L", width, height, pixels, None, {}, None)
