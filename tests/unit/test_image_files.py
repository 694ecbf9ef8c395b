"""Pictures as people save them must look as they do in a viewer."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from dllm_backend.images import files
from support.pictures import encoded, noise, saved

UPRIGHT = noise(12, 8)


def pixels(file):
    return np.asarray(files.decode(file, "it"))


def test_rotation_is_applied_and_the_key_follows_the_content():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    sideways = saved(UPRIGHT.transpose(Image.Transpose.ROTATE_90), exif=exif)
    same = [sideways, saved(UPRIGHT, "WEBP", lossless=True), saved(UPRIGHT)]
    assert all(np.array_equal(pixels(file), UPRIGHT) for file in same)
    others = [noise(12, 8, seed=1), Image.frombytes("RGB", (8, 12), UPRIGHT.tobytes())]
    keys = [files.content_key(files.decode(f, "it")) for f in [*same, *map(saved, others)]]
    assert len(set(keys)) == 3 and len(set(keys[:3])) == 1


@pytest.mark.parametrize(
    ("mode", "color", "kind", "options", "seen"),
    [
        ("RGBA", (9, 9, 9, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "WEBP", {"lossless": True}, (127, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", (0, 0, 255), "GIF", {}, (0, 0, 255)),
        ("P", (0, 0, 255), "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("I;16", 0x8000, "PNG", {}, (128, 128, 128)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
    ],
)
def test_modes(mode, color, kind, options, seen):
    file = saved(Image.new(mode, (8, 8), color), kind, **options)
    assert pixels(file)[3, 3].tolist() == pytest.approx(seen, abs=1)


def test_base64_as_tools_write_it():
    text, file = encoded(b"some bytes" * 20), b"some bytes" * 20
    lines = "\r\n".join(text[i : i + 76] for i in range(0, len(text), 76))
    for form in (lines, text.rstrip("="), f"DATA:image/png;charset=utf-8;base64,{text}"):
        assert files.read_base64(form, "it") == file


def claiming(side):
    """A PNG whose header gives a size that its data does not have."""
    file = bytearray(saved(UPRIGHT))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("not base64!", "not valid base64"),
        ("é", "not valid base64"),
        ("data:image/png,abc", "not base64"),
        ("A" * (44 << 20), "bytes: at most"),
        ("", "not a PNG"),
        (encoded(saved(UPRIGHT, "BMP")), "not a PNG"),
        (encoded(saved(noise(64, 64))[:4000]), "truncated"),
        (encoded(saved(noise(64, 64), "JPEG")[:1500]), "truncated"),
        (encoded(claiming(8200)), "more than 67108864 pixels"),
        (encoded(claiming(100_000)), "more than 67108864 pixels"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_file_names_its_cause(text, named):
    with pytest.raises(ValueError, match=f"^it .*{named}"):
        files.decode(files.read_base64(text, "it"), "it")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_pillows(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(UPRIGHT, exif=exif)
    assert np.array_equal(pixels(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_faulty_exif_does_no_harm():
    assert np.array_equal(pixels(saved(UPRIGHT, exif=b"Exif\0\0junk")), UPRIGHT)
