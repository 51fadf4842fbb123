import base64
import io
import json
import shutil
import struct
import time
import zlib
from concurrent.futures import CancelledError, ThreadPoolExecutor
from importlib import resources
from threading import Event

import numpy as np
import pytest
from PIL import Image

from tercet.model import checkpoint, media
from tercet.model.fetch import fetch_model
from tercet.model.prompts import public_token_ids
from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.runtime.settings import RenderSettings
from tercet.v1 import render_pb2 as pb
from tercet_render.media import images
from tercet_render.media.budget import MemoryBudget
from tercet_render.media.processors.idefics3 import Idefics3Images
from tercet_render.renderer import Renderer
from tests.support.media_families import FAMILIES
from tests.support.media_requests import open_renderer, render
from tests.support.pictures import (
    GREY_HEIC,
    ONE_TILE,
    VISION_MODEL,
    data_url,
    encoded,
    load_processor,
    noise,
    processed,
)

IMAGE_TOKEN, ROWS = 49190, 64
DOT, RED = data_url(noise(1, 1)), Image.new("RGB", (4, 4), "red")
EMBEDS = {"type": "prompt_embeds", "first_row": 0, "num_rows": 2}


@pytest.fixture(scope="module")
def files():
    return fetch_model(RenderSettings(model=VISION_MODEL), weights=False)


@pytest.fixture(scope="module")
def renderer(files):
    return Renderer(files, RenderSettings(model=VISION_MODEL, trust_request_chat_template=True))


@pytest.fixture(scope="module")
def processor(files):
    return load_processor(files.folder)


def turn(*parts):
    """A number stands for the image of that index."""
    kinds = {str: lambda text: {"type": "text", "text": text}, int: lambda k: {"type": "image", "index": k}, dict: dict}
    return json.dumps([{"role": "user", "content": [kinds[type(part)](part) for part in parts]}]).encode()


def encode(renderer, urls, parts=(0, "What is it?"), options=ONE_TILE, limits=None, template=None, low=False, **fields):
    request = pb.EncodeRequest(
        tokenizer_fingerprint=renderer.description.model.tokenizer_fingerprint,
        chat=pb.ChatOptions(add_generation_prompt=True, template=template),
        limits=pb.PromptLimits(**{"context_len": 8192} | (limits or {})),
        media=[pb.MediaSource(kind="image", url=url, low_detail=low) for url in urls],
        media_options_json=json.dumps(options).encode(),
        **{"inputs": [pb.Input(messages_json=turn(*parts))]} | fields,
    )
    return renderer.encode(request)


def assert_matches(response, expected):
    token_ids = np.array(response.prompts[0].token_ids)
    assert np.where(token_ids < 0, IMAGE_TOKEN, token_ids).tolist() == expected["input_ids"][0].tolist()
    rows = (-1 - token_ids[token_ids < 0]).reshape(-1, ROWS)
    assert (rows % ROWS == np.arange(ROWS)).all()
    tiles = [
        np.frombuffer(response.media[tile].tensors["pixels"].data, np.uint8).reshape(512, 512, 3)
        for tile in rows[:, 0] // ROWS
    ]
    levels = (expected["pixel_values"][0] * 127.5 + 127.5).round().byte().permute(0, 2, 3, 1)
    assert np.array_equal(tiles, levels.numpy())


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((640, 200), {}),
        ((300, 500), {"size": {"longest_edge": 1024}, "resample": 2}),
        ((700, 90), {"do_resize": False, "max_image_size": {"longest_edge": 512}}),
        ((1, 1), {"size": {"longest_edge": 512}}),
        ((3, 9000), {"size": {"longest_edge": 1024}}),
        ((9000, 1), ONE_TILE),
        ((700, 90), {"do_resize": False} | ONE_TILE),
    ],
)
def test_ids_and_pixels_are_the_processors(renderer, processor, size, options):
    image = noise(*size)
    expected = processed(processor, [image, "What is it?"], **options, input_data_format="channels_first")
    assert_matches(encode(renderer, [data_url(image)], options=options), expected)


def test_images_keep_their_order_and_one_shown_twice_is_sent_once(renderer, processor):
    first, second, options = noise(64, 20), noise(30, 30, seed=1), {"size": {"longest_edge": 600}}
    response = encode(renderer, [data_url(first), data_url(second)], ["Is\n", 1, "\nlike", 0, 1], options)
    assert_matches(response, processed(processor, ["Is\n", second, "\nlike", first, second], **options))
    assert len(response.media) == 3 + 5


def test_many_questions_share_one_image(renderer):
    endings = [pb.Input(ending=f" {number}?") for number in range(64)]
    response = encode(renderer, [DOT], inputs=endings, opening_json=turn(0, "Is it"))
    assert len(response.media) == 1
    assert response.prompts[63] == encode(renderer, [DOT], [0, "Is it 63?"]).prompts[0]


def test_tiles_are_counted_rightly_beforehand(renderer):
    config = {"vision_config": {"image_size": 16, "patch_size": 16}, "image_token_id": IMAGE_TOKEN, "scale_factor": 1}
    processor = Idefics3Images(media.MediaSpec("idefics3", config, {"image": {}}), renderer.tokenizer)
    random = np.random.default_rng(0)
    for width, height, edge, resize in random.integers(1, 90, (150, 4)).tolist():
        options = processor.options({"size": {"longest_edge": edge}, "do_resize": resize > 30})
        made = processor.process(Image.new("RGB", (width, height)), options)
        assert processor.cost((width, height), options).rows == len(made.items), (width, height, options)


def with_palette(colour):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, *colour])
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGBA", (4, 4), (255, 0, 0, 51))), (255, 204, 204)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 255, 51)), "WEBP", lossless=True), (204, 204, 255)),
        (encoded(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("L", (4, 4), 90), "JPEG"), (90, 90, 90)),
        (encoded(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (encoded(with_palette((10, 20, 30))), (10, 20, 30)),
        (encoded(with_palette((10, 20, 30)), transparency=1), (255, 255, 255)),
        (encoded(Image.new("I;16", (4, 4), 257 * 100)), (100, 100, 100)),
        (encoded(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
        (encoded(with_palette((10, 20, 30)), "GIF"), (10, 20, 30)),
        (encoded(with_palette((10, 20, 30)), "GIF", transparency=1), (255, 255, 255)),
        (encoded(RED, "GIF", save_all=True, append_images=[noise(4, 4)]), (255, 0, 0)),
        (encoded(Image.new("L", (4, 4), 90), "MPO", save_all=True, append_images=[noise(4, 4)]), (90, 90, 90)),
        (encoded(Image.new("L", (4, 4), 90), "AVIF", quality=100), (90, 90, 90)),
        (encoded(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (encoded(Image.new("I;16B", (4, 4), 257 * 100), "TIFF"), (100, 100, 100)),
        (encoded(Image.new("F", (4, 4), 0.5), "TIFF"), (128, 128, 128)),
        (encoded(Image.new("I;16", (4, 4), 257 * 100), "PPM"), (100, 100, 100)),
        (encoded(RED, "TIFF", compression="tiff_lzw"), (255, 0, 0)),
        (encoded(RED, "BMP"), (255, 0, 0)),
        (encoded(RED, "TGA"), (255, 0, 0)),
        (encoded(RED, "ICO", sizes=[(4, 4)]), (255, 0, 0)),
        (encoded(RED, "ICO", sizes=[(4, 4)], bitmap_format="bmp"), (255, 0, 0)),
        (encoded(RED, exif=b"Exif\0\0damaged"), (255, 0, 0)),
        (base64.b64decode(GREY_HEIC), (90, 90, 90)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_format_and_mode_becomes_rgb_on_white(content, colour):
    image = images.decode(content)
    assert images.read_header(content, 1 << 20).size == image.size
    assert (image.mode, image.getpixel((2, 2))) == ("RGB", colour)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_a_photograph_is_turned_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter clockwise
    content = encoded(noise(40, 16), kind, exif=exif)
    assert np.array_equal(images.decode(content), np.rot90(Image.open(io.BytesIO(content)), -1))


def test_transparency_is_laid_on_white_across_bands():
    image = noise(700, 900, "RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert np.array_equal(images.decode(encoded(image, "TIFF")), expected)


def test_low_detail_is_one_tile(renderer, processor):
    image = noise(64, 40)
    response = encode(renderer, [data_url(image)], options={}, low=True)
    assert_matches(response, processed(processor, [image, "What is it?"], **ONE_TILE))


def test_base64_may_be_unpadded_or_url_safe(renderer):
    content = encoded(noise(9, 9)) + b"\0"
    loose = "data:text/plain;base64," + base64.urlsafe_b64encode(content).decode().rstrip("=")
    assert encode(renderer, [loose]) == encode(renderer, [data_url(content)])


def test_a_need_beyond_the_budget_waits_until_there_is_room_or_it_is_cancelled():
    budget, cancelled = MemoryBudget(10), Event()
    cancelled.set()
    with (
        budget.reserve(6, cancelled),
        budget.reserve(4, cancelled),
        pytest.raises(CancelledError),
        budget.reserve(1, cancelled),
    ):
        pass
    held, peaks = [], []

    def hold(need):
        with budget.reserve(need, Event()):
            held.append(min(need, 10))
            time.sleep(0.002)
            peaks.append(sum(held))
            held.remove(min(need, 10))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(hold, [3, 99, 4, 6] * 8))
    assert max(peaks) == 10


def test_a_users_image_tokens_stay_text(renderer, processor):
    text = "<image> and <fake_token_around_image><global-img>"
    plain, marked = (encode(renderer, [DOT], [0, words]).prompts[0].token_ids[:] for words in ("a", text))
    assert [token for token in marked if not 0 <= token < 49152] == [token for token in plain if not 0 <= token < 49152]
    assert text in processor.tokenizer.decode([token for token in marked if token >= 0])


def test_a_template_that_takes_strings_shows_images_too(renderer):
    prompt = encode(renderer, [DOT], template="{{ messages[0].content }}", return_pieces=True).prompts[0]
    assert "".join(prompt.pieces).endswith(f"<global-img>{'<image>' * ROWS}<fake_token_around_image>WhatĠisĠit?")


@pytest.mark.parametrize("keep_start", [False, True])
def test_truncation_stops_at_an_image(renderer, keep_start):
    parts = ["word " * 20, 0, "word " * 20]
    whole = encode(renderer, [DOT], parts).prompts[0].token_ids[:]
    start = whole.index(-1) - 2
    kept = whole[: start + ROWS + 3] if keep_start else whole[start:]
    limits = {"keep_tokens": len(kept), "keep_start": keep_start}
    assert encode(renderer, [DOT], parts, limits=limits).prompts[0].token_ids == kept
    with pytest.raises(InvalidRequest, match="truncate_prompt_tokens would cut into an image"):
        encode(renderer, [DOT], parts, limits=limits | {"keep_tokens": len(kept) - 1})


def claiming(width, height):
    """A PNG whose header has this size. Decoding it would fail, so any other refusal came first."""
    small = encoded(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + small[24:29]
    return data_url(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:41])


def with_scans(count):
    content = encoded(noise(8, 8), "JPEG", progressive=True)
    last_scan = content.rindex(b"\xff\xda")
    return data_url(content[:last_scan] + content[last_scan:-2] * count + content[-2:])


@pytest.mark.parametrize(
    ("urls", "changes", "words"),
    [
        ([data_url(encoded(noise(4, 4), "EPS"))], {}, "not a PNG, JPEG, WebP"),
        ([data_url(b"")], {}, "not a PNG, JPEG, WebP"),
        ([DOT, data_url(b"")], {"inputs": [pb.Input(messages_json=turn(k)) for k in (0, 0, 1)]}, r"^messages\[2\]: "),
        ([DOT, claiming(50, 50)], {"parts": [0, 1]}, "number 2 is damaged"),
        ([claiming(60000, 60000)], {}, "--max-image-pixels"),
        ([claiming(1, 1 << 20)], {}, "longest side"),
        ([with_scans(600)], {}, "more than 500 scans"),
        ([claiming(8000, 8000)], {"options": {"do_resize": False}}, "at least 192 MiB"),
        ([claiming(50, 50)], {"options": {}, "limits": {"context_len": 1000}}, "at least 1088 tokens"),
        ([DOT], {"parts": [0] * 17}, "--limit-mm-per-prompt"),
        ([DOT], {"parts": [0, EMBEDS]}, "both media and prompt_embeds"),
        ([DOT], {"template": "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"}, "places for 0"),
        ([DOT], {"options": {"do_normalize": False}}, "cannot set 'do_normalize'"),
        ([DOT], {"options": {"do_resize": "no"}}, "do_resize must be"),
        ([DOT], {"options": {"resample": 9}}, "resample must be"),
        ([DOT], {"options": {"size": 512}}, "size must be"),
        ([DOT], {"options": {"size": {"longest_edge": 0}}}, "size must be"),
        ([DOT], {"options": {"max_image_size": {"longest_edge": 256}}}, "max_image_size must be"),
    ],
)
def test_refusals(renderer, urls, changes, words):
    with pytest.raises(InvalidRequest, match=words):
        encode(renderer, urls, **changes)


def test_flags_give_defaults_and_a_request_wins():
    sized = open_renderer(VISION_MODEL, mm_processor_kwargs={"size": {"longest_edge": 1024}, "fps": 1})
    assert [len(encode(sized, [DOT], options=given).media) for given in ({}, ONE_TILE)] == [5, 1]
    assert not open_renderer(VISION_MODEL, limit_mm_per_prompt={"image": 0, "video": 1}).description.media_kinds


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"limit_mm_per_prompt": {"images": 1}}, "cannot set 'images'"),
        ({"limit_mm_per_prompt": {"image": "many"}}, "whole numbers"),
        ({"mm_processor_kwargs": {"num_crops": 1}}, "'num_crops'"),
        ({"allowed_media_domains": ["https://localhost"]}, "whole host names"),
        ({"allowed_local_media_path": __file__}, "must be a folder"),
    ],
)
def test_bad_flags_stop_start_up(flags, words):
    with pytest.raises(StartupError, match=words):
        open_renderer(VISION_MODEL, **flags)


def test_the_template_may_be_in_the_processors_file(files, renderer, tmp_path):
    for path in files.folder.glob("*.json"):
        shutil.copy(path, tmp_path)
    config = checkpoint.read_json(tmp_path / "tokenizer_config.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "for text alone"}))
    settings = RenderSettings(model=str(tmp_path))
    assert encode(Renderer(fetch_model(settings, weights=False), settings), [DOT]) == encode(renderer, [DOT])


def test_mistrals_own_format_has_the_tokens_of_its_library(tmp_path, monkeypatch):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers import image, mistral

    FAMILIES["mistral3"](tmp_path)
    tekken = json.loads((resources.files("mistral_common") / "data" / "tekken_240911.json").read_text())
    tekken["multimodal"] = {"image_patch_size": 4, "max_image_size": 64, "spatial_merge_size": 2}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    config = json.loads((tmp_path / "config.json").read_text()) | {"image_token_index": 10}
    config["text_config"]["vocab_size"] = 131072
    (tmp_path / "config.json").write_text(json.dumps(config))
    parts = [noise(70, 30), noise(20, 50), "Which is [IMG]?"]
    response = render(open_renderer(tmp_path, tokenizer_mode="mistral"), parts)

    monkeypatch.setattr(image, "transform_image", lambda *_: np.zeros((3, 1, 1)))  # only tokens are compared
    content = [*({"type": "image", "image": one} for one in parts[:2]), {"type": "text", "text": parts[2]}]
    request = ChatCompletionRequest(messages=[{"role": "user", "content": content}])
    expected = mistral.MistralTokenizer.from_file(tmp_path / "tekken.json").encode_chat_completion(request).tokens
    assert public_token_ids(response.prompts[0].token_ids, response.media) == expected
