import io
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps
from support import write_lines

import modeling_uniter as mu
from modeling_uniter.data.photos import open_photos
from modeling_uniter.processing import photo as reading
from modeling_uniter.processing.photo import UnreadablePhoto, load_photo, photo_size, read_photo

COLOUR = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48)))
GREY = COLOUR[..., 0]


def encoded(pixels, kind, orientation=None, **options):
    if orientation:
        (exif := Image.Exif())[0x0112] = orientation
        options["exif"] = exif.tobytes()
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def deep_colour_png(pixels):
    """Pillow cannot write one."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")


def assert_reads_as(picture, expected, tolerance=0):
    wanted = np.asarray(Image.fromarray(expected).convert("RGB"), int)
    assert np.abs(np.asarray(load_photo(picture), int) - wanted).max() <= tolerance


def test_every_form_of_a_picture_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := encoded(COLOUR, "PNG"))
    image, tensor = Image.fromarray(COLOUR), torch.tensor(COLOUR).permute(2, 0, 1)
    cells = [{"bytes": content, "path": "elsewhere.png"}, {"bytes": None, "path": str(path)}]
    numbers = [COLOUR, COLOUR / 255, COLOUR.astype(float), COLOUR.astype(int), tensor, (tensor / 255).requires_grad_()]
    for form in [
        path,
        str(path),
        content,
        io.BytesIO(content),
        *cells,
        *numbers,
        *map(image.convert, ("RGBA", "CMYK")),
    ]:
        assert_reads_as(form, COLOUR)
    assert_reads_as((tensor / 255).bfloat16(), COLOUR, 1)
    assert_reads_as(Image.new("RGBA", (8, 6)), np.full((6, 8), 255, np.uint8))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_sensors_bits_give_the_eight_bit_twin(bits):
    for factor in (2 ** (bits - 8), (2**bits - 1) / 255):
        grey, colour = ((pixels * float(factor)).round().astype(np.uint16) for pixels in (GREY, COLOUR))
        for form in (grey, encoded(grey, "PNG"), encoded(grey, "TIFF"), encoded(grey.astype(np.float32), "TIFF")):
            assert_reads_as(form, GREY)
        assert_reads_as(deep_colour_png(colour), COLOUR)


@pytest.mark.parametrize("white", [1, 255])
def test_floats_may_overshoot_their_range_but_not_be_normalised(white):
    pixels, expected = (GREY / 255 * white).astype(np.float32), GREY.copy()
    pixels[0, :2], expected[0, :2] = (1.06 * white, -0.03 * white), (255, 0)
    assert_reads_as(pixels, expected)
    assert_reads_as(encoded(pixels, "TIFF"), expected)
    for wrong in (GREY / 127.5 - 1, (GREY / 255 - 0.45) / 0.22, GREY * np.nan):
        with pytest.raises(UnreadablePhoto, match="before normalisation"):
            load_photo(wrong)


@pytest.mark.parametrize(("kind", "tolerance"), [("PNG", 0), ("TIFF", 0), ("JPEG", 12), ("HEIF", 12)])
def test_exif_rotation(kind, tolerance):
    content = (
        encoded(np.rot90(GREY), kind, orientation=6, quality=95) if tolerance else encoded(np.rot90(GREY), kind, 6)
    )
    assert_reads_as(content, GREY, tolerance)
    assert_reads_as(Image.open(io.BytesIO(content)), GREY, tolerance)
    assert photo_size(content) == (64, 48)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_pillow_turns_it_and_only_once(orientation):
    content = encoded(COLOUR, "PNG", orientation)
    assert_reads_as(load_photo(content), np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content)))))


def exif_block(entries):
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


TAGS = st.sampled_from([282, 283, 296, 306, 34665, 34853, 700])
ENTRIES = st.tuples(TAGS, st.integers(0, 13), st.integers(0, 3), st.binary(min_size=4, max_size=4))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@given(st.lists(ENTRIES, max_size=4), st.binary(max_size=20))
@example([(282, 2, 2, b"7\0\0\0"), (296, 3, 1, b"\2\0\0\0")], b"II*\0")
def test_malformed_exif_costs_neither_the_photo_nor_its_rotation(kind, entries, noise):
    turned = encoded(GREY, kind, exif=exif_block([(274, 3, 1, b"\6\0\0\0"), *entries]))
    for content, size in ((turned, (48, 64)), (encoded(GREY, kind, exif=b"Exif\0\0" + noise), (64, 48))):
        assert load_photo(content).size == photo_size(content) == size


def frames(kind, *pictures, tags=()):
    first, *rest = images = list(map(Image.fromarray, pictures))
    for image, own in zip(images, tags, strict=False):
        image.encoderinfo = {"tiffinfo": own}
    options = {"tiffinfo": tags[0]} if tags else {"lossless": True}
    first.save(buffer := io.BytesIO(), kind, save_all=True, append_images=rest, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_the_first_frame_is_read_unless_it_shows_nothing(kind):
    assert_reads_as(frames(kind, GREY // 2, GREY[::-1]), GREY // 2)
    fade = [] if kind == "TIFF" else [GREY // 10, GREY // 2]
    for blank in (0 * GREY, 0 * GREY + 255):
        content = frames(kind, blank, *fade, GREY, GREY[::-1])
        assert_reads_as(content, GREY)
        assert_reads_as(opened := Image.open(io.BytesIO(content)), GREY)
        assert opened.tell() == 0
    opened.seek(opened.n_frames - 1)
    assert_reads_as(opened, GREY[::-1])


@pytest.mark.parametrize("mark", [{254: 1}, {255: 2}, {}])
def test_a_thumbnail_is_passed_over(mark):
    content = frames("TIFF", COLOUR[::4, ::4], COLOUR, tags=[mark, {254: 0, 255: 1}])
    for form in (content, Image.open(io.BytesIO(content))):
        assert_reads_as(form, COLOUR)
    assert_reads_as(frames("TIFF", COLOUR[:9], COLOUR), COLOUR[:9])  # a page of its own


def test_a_raw_file_is_not_read_as_its_thumbnail():
    mosaic = frames("TIFF", GREY[::4, ::4], GREY, tags=[{254: 1}, {254: 0}])
    before, _, after = mosaic.rpartition(struct.pack("<HHIH", 262, 3, 1, 1))
    mosaic = before + struct.pack("<HHIH", 262, 3, 1, 32803) + after
    nested = (encoded(GREY, "TIFF", tiffinfo=tags | {330: 8}) for tags in ({254: 1}, {50706: b"\1\4\0\0"}))
    for content in (mosaic, *nested):
        with pytest.raises(UnreadablePhoto, match=r"thumbnail.*RAW"):
            load_photo(content)


@pytest.mark.parametrize(
    ("mode", "fill", "outline", "is_dark"),
    [
        ("RGBA", "white", None, True),
        ("RGBA", (255, 255, 255, 90), None, True),
        ("LA", "whitesmoke", None, True),
        ("P", "white", None, True),
        ("RGBA", "red", "white", True),
        ("RGBA", "white", "black", False),
        ("RGBA", "red", None, False),
    ],
)
def test_transparency_is_laid_on_what_shows_the_drawing(mode, fill, outline, is_dark):
    drawing = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(drawing).ellipse((16, 16, 48, 48), fill, outline, 2)
    drawing.convert(mode).save(buffer := io.BytesIO(), "PNG")
    assert load_photo(buffer).getpixel((0, 0)) == (reading.DARK if is_dark else (255, 255, 255))


@given(st.booleans(), st.floats(0, 0.95))
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(progressive, share):
    content = encoded(COLOUR, "JPEG", progressive=progressive)
    assert load_photo(content[:-2]).tobytes() == load_photo(content).tobytes()
    with pytest.raises(UnreadablePhoto, match=r"^a\.jpg cannot be read"):
        load_photo((whole := encoded(COLOUR, "JPEG"))[: int(share * len(whole))], "a.jpg")


def test_what_is_no_photo_is_named(tmp_path):
    for content in (b"", b"<html>", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", encoded(COLOUR, "PNG")[:300]):
        (tmp_path / "a.png").write_bytes(content)
        with pytest.raises(UnreadablePhoto, match=r"a\.png cannot be read"):
            load_photo(tmp_path / "a.png")


def test_a_huge_jpeg_is_decoded_small_and_keeps_its_own_pixels_for_boxes(monkeypatch):
    content = encoded(np.rot90(np.asarray(Image.fromarray(COLOUR).resize((640, 480)))), "JPEG", orientation=6)
    extractor, boxes = mu.load_extractor("pixels", cells=2), [[100, 50, 640, 333]]
    whole = [extractor(content), extractor(content, boxes)]
    monkeypatch.setattr(reading, "REDUCED_ABOVE_PIXELS", 300_000)
    monkeypatch.setattr(reading, "REDUCED_PIXELS", 15_000)
    assert read_photo(content).image.size == (160, 120) and load_photo(content).size == (640, 480)
    for reduced, expected in zip([extractor(content), extractor(content, boxes)], whole, strict=True):
        assert reduced.size == (640, 480) and torch.equal(reduced.boxes, expected.boxes)
        torch.testing.assert_close(reduced.features, expected.features, atol=0.05, rtol=0)
    monkeypatch.setattr(reading, "MOST_JPEG_PIXELS", 300_000)
    with pytest.raises(UnreadablePhoto, match="megapixels"):
        read_photo(content)


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ([0.1, 0.2, 0.5, 1], "shares"),
        ([0, 0, 48, 64], "outside its 64×48 photo.*EXIF"),
        ([30, 9, 20, 20], "x2, y2"),
    ],
)
def test_every_route_refuses_the_same_boxes(box, cause, processor, tmp_path):
    (photo := tmp_path / "a.jpg").write_bytes(encoded(np.rot90(GREY), "JPEG", orientation=6))
    processor, regions = (
        mu.UniterProcessor(processor.tokenizer, "pixels"),
        mu.Regions(torch.ones(1, 4), [box], (64, 48)),
    )
    table = write_lines(tmp_path / "boxes.jsonl", [{"image": "a.jpg", "boxes": [box]}])
    routes = [
        lambda: processor(photo, boxes=[box]),
        lambda: processor(regions=regions),
        lambda: mu.save_regions({"a.jpg": regions}, tmp_path / "own"),
        lambda: mu.load_examples("pretrain", [{"image": "a.jpg", "text": "a"}], {"a.jpg": regions}),
        lambda: mu.extract_regions(photo, tmp_path / "store", "pixels", boxes=table),
    ]
    for route in routes:
        with pytest.raises(ValueError, match=cause):
            route()


def test_folders_and_zips_list_their_photos_and_count_the_rest(tmp_path, monkeypatch, caplog):
    files = {"trip/é.heic": encoded(COLOUR, "HEIF"), "b.PNG": encoded(COLOUR, "PNG")}
    others = {"c.CR2": b"raw", "trip/d.cr2": b"raw", "__MACOSX/._b.PNG": b"fork"}
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.mkdir("trip")
        for name, content in (files | others).items():
            (file := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            archive.writestr(name.replace("/", "\\"), content)
    (locked := tmp_path / "photos/lost+found").mkdir()

    def iterdir(folder, usual=Path.iterdir):  # permissions do not bind root
        if folder == locked:
            raise PermissionError(13, "Permission denied")
        return usual(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    for source in ("all.zip", "photos"):
        with open_photos(tmp_path / source) as photos:
            assert {key: read() for key, read in photos.items()} == files and photos.passed_over == {".cr2": 2}
    assert photos.unreadable_folders == [str(locked)] and "lost+found" in caplog.text and "2 .cr2" in caplog.text
    with open_photos(tmp_path / "photos/../photos/trip") as inner:
        assert inner["é.heic"].origin == photos["trip/é.heic"].origin
    (tmp_path / "cut.zip").write_bytes((tmp_path / "all.zip").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cut\.zip is not"), open_photos(tmp_path / "cut.zip"):
        pass
