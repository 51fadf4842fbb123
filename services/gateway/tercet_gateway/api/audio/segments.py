"""Timed segments of text, from a window's tokens, and the subtitle files that show them."""

import html
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tercet.model.vocabulary import Vocabulary
from tercet.v1.media_pb2 import TimestampRules
from tercet_gateway.api.audio.transcription import Window
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.schema import Json

_STEP_S, _FRAMES_PER_S = 0.02, 100


class Segment(NamedTuple):
    window: Window
    start: float
    end: float
    text: str
    token_ids: list[int]
    logprobs: list[float]

    def to_json(self, number: int, temperature: float) -> Json:
        encoded = self.text.encode()
        return {
            "id": number,
            "seek": round(self.window.start * _FRAMES_PER_S),
            "start": self.start,
            "end": self.end,
            "text": self.text,
            "tokens": self.token_ids,
            "temperature": temperature,
            "avg_logprob": sum(self.logprobs) / len(self.logprobs),
            "compression_ratio": len(encoded) / len(zlib.compress(encoded)),
            "no_speech_prob": self.window.no_speech,
        }


def find_segments(window: Window, whole: Delta, rules: TimestampRules, vocabulary: Vocabulary) -> Iterator[Segment]:
    """Text that no time follows runs to the window's end, and no time lies beyond that."""
    tokens = whole.token_ids

    def time_at(place: int, default: float) -> float:
        is_time = 0 <= place < len(tokens) and tokens[place] >= rules.first_token_id
        seconds = window.start + (tokens[place] - rules.first_token_id) * _STEP_S if is_time else default
        return round(min(seconds, window.end), 2)

    for is_time, group in groupby(range(len(tokens)), key=lambda place: tokens[place] >= rules.first_token_id):
        places = list(group)
        own = [tokens[place] for place in places if tokens[place] < rules.eos_token_id]
        if not is_time and (text := vocabulary.decode(own)).strip():
            logprobs = [position.logprobs[0] for position in whole.logprobs[places[0] : places[-1] + 1]]
            start, end = time_at(places[0] - 1, window.start), time_at(places[-1] + 1, window.end)
            with_times = tokens[max(0, places[0] - 1) : places[-1] + 2]
            yield Segment(window, start, end, text, [one for one in with_times if one != rules.eos_token_id], logprobs)


def to_srt(segments: Sequence[Segment]) -> str:
    return "".join(f"{number}\n{_times(one, ',')}\n{_line(one)}\n\n" for number, one in enumerate(segments, 1))


def to_vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(f"{_times(one, '.')}\n{html.escape(_line(one), quote=False)}\n\n" for one in segments)


def _line(segment: Segment) -> str:
    """A blank line or an arrow would start another cue."""
    return " ".join(segment.text.split()).replace("-->", "→")


def _times(segment: Segment, separator: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d}{separator}{milliseconds:03d}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
