"""Opens an audio or video file with FFmpeg, which is kept to that file's bytes and to the usual formats."""

import contextlib
import io
from collections.abc import Iterator
from typing import NoReturn

import av
from av.container import InputContainer

from tercet_render.media import trial
from tercet_render.media.errors import BadMedia

# None of these is a playlist or a script. QuickTime can refer to other files, but only with `enable_drefs`.
_UNINDEXED_FORMATS = "wav,w64,aiff,mp3,aac,flac,ogg,amr,mpegts,mpeg,gif"
_FORMATS = f"{_UNINDEXED_FORMATS},caf,mov,matroska,avi,flv,asf"
_AUDIO_CODECS = (
    "pcm_u8,pcm_s8,pcm_s16le,pcm_s16be,pcm_s24le,pcm_s24be,pcm_s32le,pcm_s32be,pcm_f32le,pcm_f32be,pcm_f64le,pcm_f64be,"
    "pcm_alaw,pcm_mulaw,adpcm_ms,adpcm_ima_wav,gsm_ms,mp3,mp3float,mp2,mp2float,aac,aac_latm,alac,flac,vorbis,libvorbis,"
    "opus,libopus,speex,amrnb,amrwb,ac3,eac3,wmav2"
)
_VIDEO_CODECS = "h264,hevc,vp8,vp9,av1,libdav1d,mpeg4,mpeg2video,mpeg1video,mjpeg,prores,theora,h263,flv,wmv3,gif,png"
_NAMES = {"audio": "WAV, MP3, FLAC, Ogg, M4A, WebM", "video": "MP4, MOV, WebM, MKV, AVI, MPEG"}
_AUDIO_PIXELS = 1 << 24  # a cover, or the first frames of a video whose sound is wanted


def _refuse_reference(*_: object) -> NoReturn:
    raise BadMedia("refers to another file or address")


@contextlib.contextmanager
def open_container(
    content: bytes, kind: str, max_pixels: int = _AUDIO_PIXELS, *, again: bool = False
) -> Iterator[InputContainer]:
    """Whatever FFmpeg raises within the block is put down to the file. `again` spares it a second trial."""
    options = {
        "format_whitelist": _FORMATS,
        "protocol_whitelist": "none",
        "codec_whitelist": f"{_AUDIO_CODECS},{_VIDEO_CODECS}",
        "max_pixels": str(max_pixels),  # opening a file decodes a few of its frames
    }
    container = None if again else _open(content, options | {"format_whitelist": _UNINDEXED_FORMATS})
    if container is None and not (again or trial.opens_within_limits(content, options)):
        raise BadMedia("is damaged, or has an index that is far too large for it")
    if (container := container or _open(content, options)) is None:
        raise BadMedia(f"is damaged, or is no {_NAMES[kind]} or other common {kind} file")
    try:
        with container:
            yield container
    except (av.FFmpegError, OSError):
        raise BadMedia("is damaged or cut off") from None


def _open(content: bytes, options: dict[str, str]) -> InputContainer | None:
    try:
        return av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore", io_open=_refuse_reference)
    except (av.FFmpegError, OSError, ValueError):
        return None


def check_codec(stream: av.stream.Stream) -> None:
    name = stream.codec_context.name if stream.codec_context else "an unknown codec"
    if name not in f"{_AUDIO_CODECS},{_VIDEO_CODECS}".split(","):
        raise BadMedia(f"is in {name}, which is not supported")
