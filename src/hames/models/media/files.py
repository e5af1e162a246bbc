"""Prepares files for a model: checks and shrinks pictures, checks recordings, and reads a message's attachments."""

import asyncio
import io
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from hames.errors import NotFound, StepError
from hames.extras import needs_extra
from hames.journal.values import File, Json, JsonObject, is_file
from hames.kernel.view import RunView
from hames.models.messages import Message, user_message

if TYPE_CHECKING:
    from PIL.Image import Image


MAX_PICTURE_BYTES = 50 * 2**20
MAX_PIXELS = 80_000_000
MAX_SENT_BYTES = 3 * 2**20  # Some providers refuse 5 MB, measured after base64 encoding.
_JPEG_QUALITY = 90
# Only these formats are allowed, because Pillow reads some others by running external programs.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "BMP", "TIFF")
_SENT_UNCHANGED = {"JPEG": "image/jpeg", "PNG": "image/png"}
_ORIENTATION_TAG = 274
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


MAX_SOUND_BYTES = 100 * 2**20
MAX_DURATION_S = 2 * 3600
# Keyed by FFmpeg's name. Only these are allowed, because FFmpeg also reads playlists, which name other files and hosts.
_SOUND_FORMATS = {
    "wav": (".wav", "audio/wav"),
    "mp3": (".mp3", "audio/mpeg"),
    "mov": (".m4a", "audio/mp4"),
    "ogg": (".ogg", "audio/ogg"),
    "flac": (".flac", "audio/flac"),
    "matroska": (".webm", "audio/webm"),
}


def bad_file(file: File, fault: str) -> StepError:
    return StepError(f"{file.name} {fault}", code="bad_file")


def check_size(file: File, max_bytes: int) -> None:
    if not file.data:
        raise bad_file(file, "is empty")
    if len(file.data) > max_bytes:
        raise bad_file(file, f"has {len(file.data):,} bytes; the limit is {max_bytes:,}")


def fit_picture(file: File, max_edge: int) -> File:
    """Check a picture by its contents and shrink it. EXIF and XMP data are removed, since they may hold a location."""
    with needs_extra("media", "Reading a picture"):
        import pi_heif
        from PIL import Image, UnidentifiedImageError

    pi_heif.register_heif_opener()
    check_size(file, MAX_PICTURE_BYTES)
    try:
        picture = Image.open(io.BytesIO(file.data), formats=_PICTURE_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_small = max(picture.size) <= max_edge and len(file.data) <= MAX_SENT_BYTES
        picture.draft(None, (max_edge, max_edge))  # This decodes a large JPEG at a fraction of its size.
        picture.load()
        is_plain = picture.mode in ("RGB", "L") and not picture.getexif() and "xmp" not in picture.info
        if is_small and is_plain and picture.format in _SENT_UNCHANGED:
            return File(file.data, file.name, _SENT_UNCHANGED[picture.format])
        upright = _on_white(_upright(picture))
    except Image.DecompressionBombError:
        raise bad_file(file, f"has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise bad_file(file, f"is not a picture in a known format ({', '.join(_PICTURE_FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # Each decoder raises its own errors.
        raise bad_file(file, f"is a damaged picture: {error}") from None
    upright.thumbnail((max_edge, max_edge))
    saved = io.BytesIO()
    upright.save(saved, "JPEG", quality=_JPEG_QUALITY)
    return File(saved.getvalue(), file.name, "image/jpeg")


def _upright(picture: "Image") -> "Image":
    """Rotate by the EXIF tag. Pillow's exif_transpose also rewrites other tags, and fails on one with a wrong type."""
    from PIL.Image import Transpose

    turn = _TRANSPOSITIONS.get(picture.getexif().get(_ORIENTATION_TAG, 1))
    return picture.transpose(Transpose[turn]) if turn else picture


def _on_white(picture: "Image") -> "Image":
    """Flatten onto white. Dropping the alpha channel would turn black text on a transparent background all black."""
    from PIL import Image

    if picture.mode.startswith("I;16"):  # A plain conversion would clip 16-bit values to white.
        picture = picture.convert("I").point(lambda value: value / 256)
    rgba = picture.convert("RGBA")
    page = Image.new("RGB", picture.size, "white")
    page.paste(rgba, mask=rgba)
    return page


class Sound(NamedTuple):
    file: File  # Its name and type match its contents, because servers rely on the extension.
    duration_s: float


def check_recording(file: File) -> Sound:
    with needs_extra("media", "Reading a recording"):
        import av

    check_size(file, MAX_SOUND_BYTES)
    try:
        options = {"format_whitelist": ",".join(_SOUND_FORMATS)}
        container = av.open(io.BytesIO(file.data), "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError:
        raise bad_file(file, "is not a recording in a known format (WAV, MP3, M4A, OGG, FLAC, WebM)") from None
    with container:
        extension, content_type = _SOUND_FORMATS[container.format.name.partition(",")[0]]
        duration_s = 0.0
        try:
            for frame in container.decode(audio=0) if container.streams.audio else ():
                if (duration_s := duration_s + frame.samples / frame.sample_rate) > MAX_DURATION_S:
                    raise bad_file(file, f"is longer than {MAX_DURATION_S // 3600} hours, which is the limit")
        except av.FFmpegError as error:
            raise bad_file(file, f"is a damaged recording: after {duration_s:.1f} s, {error.strerror}") from None
    if not duration_s:
        raise bad_file(file, "holds no sound")
    return Sound(File(file.data, PurePosixPath(file.name).stem + extension, content_type), round(duration_s, 3))


def is_picture(file: JsonObject) -> bool:
    return str(file["content_type"]).startswith("image/")


def pictures_in(value: Json) -> list[JsonObject]:
    """Return the pictures in `value`, at any depth."""
    if is_file(value):
        return [value] if is_picture(value) else []
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [picture for part in parts for picture in pictures_in(part)]


def attached_to(messages: Sequence[Message]) -> list[JsonObject]:
    return [file for message in messages for file in message.get("files", ())]


async def read_attached(
    run: RunView, messages: Sequence[Message], max_edge: int
) -> tuple[list[Message], dict[str, File]]:
    """Return the messages to send and their files by digest, with the pictures checked and shrunk.

    A bad file fails the call only if it is in the last message. An earlier one has already failed its own turn, or was
    erased with that turn, and must not fail every later turn.
    """
    files: dict[str, File] = {}
    for digest, value in {value["file"]: value for value in attached_to(messages)}.items():
        try:
            file = await run.read_file(value)
            files[digest] = await asyncio.to_thread(fit_picture, file, max_edge) if is_picture(value) else file
        except (NotFound, StepError):
            if any(digest == each["file"] for each in attached_to(messages[-1:])):
                raise
    return [_without_missing_files(files, message) for message in messages], files


def _without_missing_files(files: dict[str, File], message: Message) -> Message:
    attached = attached_to([message])
    notes = [f"[{each['name']} is damaged or has been erased]" for each in attached if each["file"] not in files]
    if not notes:
        return message
    kept = [each for each in attached if each["file"] in files]
    return user_message("\n".join([message["content"], *notes]), kept)
