import base64
import io
import struct
import zlib
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from hames import File
from hames.definitions.models import ModelSpec
from hames.embedded.job import DEFAULTS, suited_to
from hames.models.media import files as pictures
from hames.store.maintenance.erasure import erase_run
from hames.testing import ScriptedModel
from support.chat_server import ChatServer

LOOK = 'type = "image"\nimage = "{{ params.photo }}"\nprompt_template = "What is this?"\n'
ORIENTATION, MAKE, X_RESOLUTION = 274, 271, 282


def saved(picture, format, **options):
    data = io.BytesIO()
    picture.save(data, format, **options)
    return data.getvalue()


def sideways_photo(size=(4000, 3000)):
    """As a phone stores it: red on the left, and a note to turn it so that red is on top."""
    picture, exif = Image.new("RGB", size, "blue"), Image.Exif()
    picture.paste("red", (0, 0, size[0] // 2, size[1]))
    exif.update({ORIENTATION: 6, MAKE: "Phone"})
    return saved(picture, "JPEG", exif=exif)


def claiming_to_be(width, height):
    png = saved(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def fitted(data):
    return Image.open(io.BytesIO(pictures.fit_picture(File(data), 1000).data))


def is_red_above_blue(picture):
    top, bottom = (picture.getpixel((picture.width - 5, y)) for y in (5, picture.height - 5))
    return top[0] > 200 > top[2] and bottom[2] > 200 > bottom[0]


async def test_a_phone_photo_reaches_a_hosted_model_upright_scaled_and_without_exif(project, run_task):
    async with ChatServer({"colour": "red"}) as server:
        project.write({"hames.toml": f'[models.default]\nmodel = "m"\nbase_url = "{server.url}"\nmax_image_edge = 800'})
        schema = 'output_schema = { type = "object", required = ["colour"] }'
        run = await run_task(LOOK + schema, photo=File(sideways_photo(), "IMG_1.jpg", "image/jpeg"))
    assert run["output"] == {"colour": "red"}
    kind, _, data = server.requests[0]["messages"][-1]["content"][0]["image_url"]["url"].partition(",")
    sent = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (kind, sent.size, dict(sent.getexif())) == ("data:image/jpeg;base64", (600, 800), {})
    assert is_red_above_blue(sent)
    assert data not in str([event.data for event in await project.events(run)])


def test_a_location_in_xmp_is_not_sent():
    photo = saved(Image.new("RGB", (8, 8)), "JPEG", xmp=b"<exif:GPSLatitude>48,51N</exif:GPSLatitude>")
    assert b"GPSLatitude" in photo and b"GPSLatitude" not in pictures.fit_picture(File(photo), 1000).data


def test_a_photo_with_a_mistyped_exif_tag_is_read_upright():
    as_text, as_fraction = (struct.pack(">HH", tag, 2) for tag in (MAKE, X_RESOLUTION))
    picture = fitted(sideways_photo((80, 60)).replace(as_text, as_fraction, 1))
    assert picture.size == (60, 80) and is_red_above_blue(picture)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_every_orientation_is_undone_once(format, orientation):
    picture, exif = Image.new("RGB", (48, 32), "black"), Image.Exif()
    picture.paste("white", (0, 0, 16, 16))
    exif[ORIENTATION] = orientation
    data = saved(picture, format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert fitted(data).convert("1", dither=0).tobytes() == expected.convert("1", dither=0).tobytes()


def test_an_iphone_photo_is_read_upright():
    picture = fitted(Path(__file__).with_name("sideways.heic").read_bytes())
    assert picture.size == (64, 128) and is_red_above_blue(picture)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [("RGBA", (0, 0, 0, 0), "PNG", 255), ("I;16", 32768, "PNG", 128), ("CMYK", (0, 0, 0, 255), "JPEG", 0)],
)
def test_transparent_deep_and_print_colours_look_as_they_did(mode, colour, format, expected):
    assert fitted(saved(Image.new(mode, (8, 8), colour), format)).getpixel((4, 4)) == (expected,) * 3


@pytest.mark.parametrize("label", ["image/jpeg", "application/octet-stream"])
async def test_a_small_picture_goes_as_it_is_under_its_true_type(project, run_task, label):
    model = project.models["default"] = ScriptedModel("a square")
    png = saved(Image.new("RGB", (20, 20)), "PNG")
    assert (await run_task(LOOK, photo=File(png, "scan", label)))["output"] == "a square"
    assert list(model.requests[0].files.values()) == [File(png, "scan", "image/png")]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "content_type", "fault"),
    [
        (b"", "image/png", "is empty"),
        (b"%PDF-1.7", "application/pdf", "is not a picture"),
        (b"<svg/>", "image/svg+xml", "is not a picture"),
        (sideways_photo((800, 600))[:3000], "image/jpeg", "is a damaged picture"),
        (claiming_to_be(10_000, 10_000), "image/png", "has more than 80,000,000 pixels"),
        (claiming_to_be(90_000, 90_000), "image/png", "has more than 80,000,000 pixels"),
        (bytes(pictures.MAX_PICTURE_BYTES + 1), "image/png", "has 52,428,801 bytes"),
    ],
    ids=["empty", "pdf", "svg", "cut", "large", "huge", "heavy"],
)
async def test_a_bad_picture_is_refused_before_any_model_is_called(project, run_task, data, content_type, fault):
    model = project.models["default"] = ScriptedModel("unused")
    error = (await run_task(LOOK, photo=File(data, "照片.jpg", content_type)))["error"]
    assert (error["code"], error["path"]) == ("bad_file", "t")
    assert error["message"].startswith(f"照片.jpg {fault}")
    assert model.requests == []


async def test_an_agent_sees_the_picture_in_its_params(project):
    model = project.models["default"] = ScriptedModel("Red over blue.")
    project.write({"agents/eye.toml": '[agent]\nname = "eye"\ninstructions = "Describe."'})
    run = await project.run("eye", {"photo": File(sideways_photo(), "a.jpg", "image/jpeg")}, message="What is this?")
    assert run["output"] == "Red over blue."
    (sent,) = model.requests[0].files.values()
    assert Image.open(io.BytesIO(sent.data)).size == (1176, 1568)


@pytest.mark.parametrize("fate", ["damaged", "erased"])
async def test_a_thread_goes_on_without_a_picture_of_an_earlier_turn(project, fate):
    model = project.models["default"] = ScriptedModel(lambda request: "Yes.")
    project.write({"agents/eye.toml": '[agent]\nname = "eye"\ninstructions = "Describe."'})
    photo = File(b"no picture" if fate == "damaged" else sideways_photo((80, 60)), "a.jpg", "image/jpeg")
    first = await project.run("eye", {"photo": photo}, message="Look.", thread="t")
    assert first["status"] == ("failed" if fate == "damaged" else "succeeded")
    await project.run("eye", message="Again.", thread="t")
    if fate == "erased":
        await erase_run((await project.engine()).store, await project.record(first))
    assert (await project.run("eye", message="Still there?", thread="t"))["output"] == "Yes."
    assert model.requests[-1].messages[1] == {"role": "user", "content": "Look.\n[a.jpg is damaged or has been erased]"}


@pytest.mark.parametrize(
    ("entry", "sees"),
    [
        ({"model": "qwen.gguf"}, False),
        ({"local": {"speculative": "draft", "draft": "small.gguf"}}, False),
        ({"model": "qwen-vl.gguf", "local": {"projector": "eye.gguf"}}, True),
        ({"model": "HuggingFaceTB/SmolVLM-500M-Instruct"}, True),
    ],
)
def test_a_local_default_that_cannot_see_gives_way_to_the_embedded_vision_model(entry, sees):
    spec = ModelSpec(provider="local", **entry)
    expected = spec if sees else ModelSpec(provider="local", model=DEFAULTS["vision"][1])
    assert suited_to("vision", spec, was_named=False).model_dump() == expected.model_dump()
