"""Checks that a file is a recording, by decoding it."""

import io
from pathlib import PurePosixPath
from typing import NamedTuple

from hames.extras import needs_extra
from hames.journal.values import File
from hames.models.media.refusals import bad_file, check_size

MAX_BYTES = 100 * 2**20
MAX_DURATION_S = 2 * 3600
# By FFmpeg's name. It reads more, among them playlists, which name other files and hosts.
_FORMATS = {
    "wav": (".wav", "audio/wav"),
    "mp3": (".mp3", "audio/mpeg"),
    "mov": (".m4a", "audio/mp4"),
    "ogg": (".ogg", "audio/ogg"),
    "flac": (".flac", "audio/flac"),
    "matroska": (".webm", "audio/webm"),
}


class Recording(NamedTuple):
    file: File  # named and typed after its contents, since servers go by the extension
    duration_s: float


def check_recording(file: File) -> Recording:
    with needs_extra("media", "Reading a recording"):
        import av

    check_size(file, MAX_BYTES)
    try:
        options = {"format_whitelist": ",".join(_FORMATS)}
        container = av.open(io.BytesIO(file.data), "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError:
        raise bad_file(file, "is not a recording in a known format (WAV, MP3, M4A, OGG, FLAC, WebM)") from None
    with container:
        extension, content_type = _FORMATS[container.format.name.partition(",")[0]]
        duration_s = 0.0
        try:
            for frame in container.decode(audio=0) if container.streams.audio else ():
                if (duration_s := duration_s + frame.samples / frame.sample_rate) > MAX_DURATION_S:
                    raise bad_file(file, f"is longer than {MAX_DURATION_S // 3600} hours, which is the limit")
        except av.FFmpegError as error:
            raise bad_file(file, f"is a damaged recording: after {duration_s:.1f} s, {error.strerror}") from None
    if not duration_s:
        raise bad_file(file, "holds no sound")
    return Recording(File(file.data, PurePosixPath(file.name).stem + extension, content_type), round(duration_s, 3))
