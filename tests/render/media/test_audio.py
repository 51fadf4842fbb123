import av
import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from tercet.model.fetch import fetch_model
from tercet.runtime.errors import InvalidRequest, StartupError, Unavailable
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import SplitRecordingRequest
from tercet_render.media import audio
from tercet_render.media.errors import BadMedia
from tercet_render.media.log_mel import LogMel
from tercet_render.speech import format as speech_format
from tercet_render.speech import splitter, windows
from tercet_render.tokenizers.hf import HfTokenizer
from tests.support.media_families import FAMILIES
from tests.support.media_requests import open_renderer, render
from tests.support.pictures import encoded, noise
from tests.support.recordings import (
    FORMATS,
    RATE,
    WHISPER,
    audio_file,
    moving_square,
    tone,
    video_file,
    with_huge_index,
)

TONE = tone(3)


def decode(content, seconds=60):
    return np.concatenate(list(audio.decode(content, RATE, seconds, "the limit")))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_sound(name):
    decoded = decode(audio_file(TONE, **FORMATS[name]))
    assert len(TONE) - 200 <= len(decoded) <= len(TONE) + 2000
    lag = np.correlate(decoded[:12000], TONE[:8000]).argmax()
    assert np.corrcoef(decoded[lag:][:40000], TONE[:40000])[0, 1] > 0.98


def test_channels_are_averaged():
    both = np.stack([TONE, -0.5 * TONE], axis=1)
    header = bytearray(audio_file(np.zeros(len(TONE), np.float32), layout="stereo"))
    assert np.allclose(decode(bytes(header[: -both.nbytes]) + both.tobytes()), TONE / 4, atol=1e-6)


def test_files_as_programs_leave_them_are_read_whole():
    wav, mp3 = audio_file(TONE, codec="pcm_s16le"), audio_file(TONE, **FORMATS["mp3"])
    data = wav.index(b"data") + 4
    piped = wav[:4] + b"\xff" * 4 + wav[8:data] + b"\xff" * 4 + wav[data + 4 :]
    assert np.array_equal(decode(piped), decode(wav))
    assert len(decode(mp3 + b"TAG" + bytes(125))) == len(decode(mp3))
    assert len(decode(audio_file(TONE, "webm", "libopus", 48000, live="1"))) >= len(TONE) - 200  # as a browser records
    bare = {"container": "mp3", "codec": "libmp3lame", "id3v2_version": "0", "write_xing": "0"}
    assert len(decode(audio_file(TONE, **bare, rate=44100) + audio_file(TONE, **bare, rate=22050))) > 2 * len(TONE)


def flac_of(rates, num_frames, frame_size, layout="mono"):
    """Silent frames, which take these rates in turn."""
    streams = []
    for rate in rates:
        codec = av.CodecContext.create("flac", "w")
        codec.sample_rate, codec.layout, codec.format = rate, layout, "s16"
        codec.options = {"frame_size": str(frame_size)}
        frame = av.AudioFrame.from_ndarray(np.zeros((1, frame_size * codec.channels), np.int16), "s16", layout)
        frame.rate = rate
        streams.append([bytes(packet) for _ in range(num_frames) for packet in codec.encode(frame)])
    frames = (streams[number % len(rates)][number] for number in range(len(streams[0])))
    return b"fLaC\x80\0\0\x22" + codec.extradata + b"".join(frames)


def half_of(content):
    return content[: len(content) // 2]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is damaged, or is no WAV"),
        (b"Hello, this is text.\n" * 99, "is damaged, or is no WAV"),
        (encoded(noise(9, 9)), "is damaged, or is no WAV"),
        (video_file(moving_square(3)), "has no sound"),
        (audio_file(TONE)[:100], "has no sound|cut off"),
        *(
            (half_of(audio_file(tone(20), **FORMATS[name])), "damaged|cut off")
            for name in ("flac", "m4a", "webm", "wav", "mp3")
        ),
        (audio_file(tone(61)), "lasts 61.0 seconds; the most is 60"),
        (audio_file(tone(61), **FORMATS["mp3"]), "lasts .*6[01].* seconds; the most is 60"),
        (flac_of([65521, 65519], 400, 256), "more than 64 times"),
        (flac_of([655350], 3000, 16), "more than 500 packets a second"),
        (flac_of([655350], 140, 65535, "7.1"), "too many samples"),
        (with_huge_index(audio_file(TONE, **FORMATS["m4a"])), "index that is far too large"),
        (audio_file(TONE * np.nan), "not numbers"),
        (audio_file(TONE, rate=500), "at 500 Hz"),
        (audio_file(TONE, "matroska", "wavpack"), "wavpack, which is not supported"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(content, words):
    with pytest.raises(BadMedia, match=words):
        decode(content)


@pytest.mark.parametrize(
    "script", ["ffconcat version 1.0\nfile {}\n", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"]
)
def test_a_file_that_names_another_is_refused(tmp_path, monkeypatch, script):
    (tmp_path / "own.mp3").write_bytes(audio_file(TONE, **FORMATS["mp3"]))
    monkeypatch.chdir(tmp_path)
    for name in ("own.mp3", (tmp_path / "own.mp3").as_uri()):
        with pytest.raises(BadMedia, match="is damaged, or is no WAV"):
            decode(script.format(name).encode())


@pytest.mark.parametrize("seconds", [0.01, 2.345, 30])
def test_whispers_features_are_transformers(seconds):
    samples = tone(seconds) + np.random.default_rng(0).normal(0, 0.01, round(seconds * RATE)).astype(np.float32)
    expected = WhisperFeatureExtractor(feature_size=128)(samples, sampling_rate=RATE).input_features[0].T
    np.testing.assert_allclose(LogMel({}, 128, 3000).features(samples), expected, atol=2e-4)


@pytest.mark.parametrize("seconds", [1, 30, 30.01, 39.9, 40.1, 200])
def test_windows_hold_every_sample_once_and_part_in_pauses(seconds):
    samples = np.random.default_rng(0).normal(0, 0.1, round(seconds * RATE)).astype(np.float32)
    times = np.arange(len(samples)) / RATE
    samples[(times % 0.7 > 0.62) | (pause := times % 4.3 > 3.9)] *= 0.01  # after words, and after sentences
    parts = list(windows.split(np.array_split(samples, 37), RATE, 30 * RATE))
    assert np.array_equal(np.concatenate(parts), samples)
    assert all(min(10, seconds) <= len(part) / RATE <= 30 for part in parts)
    assert (len(parts) == 1) == (seconds <= 30)
    assert pause[np.cumsum([len(part) for part in parts[:-1]], dtype=int)].all()


@pytest.fixture(scope="module")
def whisper():
    model = fetch_model(settings := RenderSettings(model=WHISPER), weights=False)
    return model, HfTokenizer(model.folder), settings


def test_a_call_goes_on_from_any_window_and_silence_has_no_item(whisper):
    request = SplitRecordingRequest(
        file=audio_file(np.concatenate([tone(15), np.zeros(55 * RATE, np.float32), tone(9)]))
    )
    whole = list(splitter.RecordingSplitter(*whisper).split(request))
    assert [window.HasField("item") for window in whole] == [True, False, True]
    assert [window.start for window in whole[1:]] + [79] == [window.end for window in whole]
    request.first_window = 2
    assert list(splitter.RecordingSplitter(*whisper).split(request)) == whole[2:]


def test_a_prompt_stays_text_and_its_end_is_kept(whisper):
    request = SplitRecordingRequest(file=audio_file(TONE), prompt="word " * 9999 + "<|translate|><|0.00|> Tercet")
    [window] = splitter.RecordingSplitter(*whisper).split(request)
    first, *text = window.earlier_token_ids
    assert (whisper[1].pieces([first]), len(text), max(text) < 50257) == (["<|startofprev|>"], 223, True)
    assert whisper[1].hf.decode(text).endswith("> Tercet")


def test_recordings_in_progress_share_a_budget(whisper, monkeypatch):
    monkeypatch.setattr(splitter, "_BUDGET_BYTES", 12 << 20)
    own, request = splitter.RecordingSplitter(*whisper), SplitRecordingRequest(file=audio_file(TONE))
    next(first := own.split(request))
    with pytest.raises(Unavailable, match="too many recordings"):
        next(own.split(request))
    first.close()
    assert next(own.split(request)).end == 3


@pytest.mark.parametrize(
    ("generation", "language"),
    [
        ({"forced_decoder_ids": [[1, None], [2, 50359]]}, ""),
        ({"forced_decoder_ids": [[1, 50261], [2, 50359]]}, "de"),
        ({"language": "Hindi"}, "hi"),
        ({"language": "<|sv|>"}, "sv"),
        ({"is_multilingual": False}, "en"),
    ],
)
def test_a_model_that_was_tuned_for_a_language_keeps_to_it(whisper, generation, language):
    described = speech_format.describe(whisper[1], generation, 51865)
    assert (described.default_language, bool(described.task_token_ids)) == (
        language,
        "is_multilingual" not in generation,
    )


def test_an_unknown_language_stops_start_up(whisper):
    with pytest.raises(StartupError, match="'Klingon'"):
        speech_format.describe(whisper[1], {"language": "Klingon"}, 51865)


@pytest.mark.parametrize(("name", "most"), [("gemma4", 30), ("qwen2_audio", 4)])
def test_a_recording_in_a_message_is_neither_cut_nor_dropped(tmp_path, name, most):
    FAMILIES[name](tmp_path)
    renderer = open_renderer(tmp_path)
    assert render(renderer, [tone(most)]).media[0].num_rows == 25 * most
    for samples, words in ((tone(most + 1), f"lasts {most + 1}.0 seconds"), (tone(0.005), "is too short")):
        with pytest.raises(InvalidRequest, match=f"Of 2 different recordings, number 2 {words}"):
            render(renderer, [TONE, samples])
