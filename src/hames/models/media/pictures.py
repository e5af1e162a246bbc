"""Makes a picture fit for a model: upright, no larger than the model reads, and in a format that every model takes."""

import io
from typing import TYPE_CHECKING

from hames.extras import needs_extra
from hames.journal.values import File
from hames.models.media.refusals import bad_file, check_size

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 50 * 2**20
MAX_PIXELS = 80_000_000
MAX_SENT_BYTES = 3 * 2**20  # some providers refuse 5 MB, counted in base64
_JPEG_QUALITY = 90
# Pillow reads more, some of it by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "BMP", "TIFF")
_SENT_AS_THEY_ARE = {"JPEG": "image/jpeg", "PNG": "image/png"}
_ORIENTATION = 274
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def fit_picture(file: File, max_edge: int) -> File:
    """The contents decide what it is, whatever its name says. EXIF and XMP may hold a location, and stay behind."""
    with needs_extra("media", "Reading a picture"):
        import pi_heif
        from PIL import Image, UnidentifiedImageError

    pi_heif.register_heif_opener()
    check_size(file, MAX_BYTES)
    try:
        picture = Image.open(io.BytesIO(file.data), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_small = max(picture.size) <= max_edge and len(file.data) <= MAX_SENT_BYTES
        picture.draft(None, (max_edge, max_edge))  # a large JPEG is then decoded at a fraction of its size
        picture.load()
        is_plain = picture.mode in ("RGB", "L") and not picture.getexif() and "xmp" not in picture.info
        if is_small and is_plain and picture.format in _SENT_AS_THEY_ARE:
            return File(file.data, file.name, _SENT_AS_THEY_ARE[picture.format])
        upright = _on_white(_upright(picture))
    except Image.DecompressionBombError:
        raise bad_file(file, f"has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise bad_file(file, f"is not a picture in a known format ({', '.join(_FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # each decoder has its own
        raise bad_file(file, f"is a damaged picture: {error}") from None
    upright.thumbnail((max_edge, max_edge))
    saved = io.BytesIO()
    upright.save(saved, "JPEG", quality=_JPEG_QUALITY)
    return File(saved.getvalue(), file.name, "image/jpeg")


def _upright(picture: "Image") -> "Image":
    """Pillow's exif_transpose also writes the other tags anew, and fails on any that a camera gave a wrong type."""
    from PIL.Image import Transpose

    turn = _TURNS.get(picture.getexif().get(_ORIENTATION, 1))
    return picture.transpose(Transpose[turn]) if turn else picture


def _on_white(picture: "Image") -> "Image":
    """Dropping transparency instead would turn black writing on a clear ground all black."""
    from PIL import Image

    if picture.mode.startswith("I;16"):  # which a plain conversion clips to white
        picture = picture.convert("I").point(lambda value: value / 256)
    layer = picture.convert("RGBA")
    page = Image.new("RGB", picture.size, "white")
    page.paste(layer, mask=layer)
    return page
