import json
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tercet.model.media_items import MediaItem
from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.engine.encoder_cache import EncoderCache
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels.cpu.backend import CpuKernels
from tests.support.batches import make_batch
from tests.support.models import build_model, forward_logits, open_engine

IMAGE_TOKEN = 300
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
# With 25 patches a side, rounding shifts some positions. SmolVLM-2B has 27, and pixels left over.
GEOMETRY = {"idefics3": (50, 2, 5), "smolvlm": (55, 2, 3)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        folder, (image_size, patch_size, merge) = tmp_path_factory.mktemp(name), GEOMETRY[name]
        sizes = {"intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
        text = sizes | {"model_type": "llama", "hidden_size": 64, "vocab_size": 301, "max_position_embeddings": 512}
        tower = sizes | {"hidden_size": 144, "image_size": image_size, "patch_size": patch_size}
        config = AutoConfig.for_model(
            name, text_config=text, vision_config=tower, scale_factor=merge, image_token_id=IMAGE_TOKEN, pad_token_id=0
        )
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config).requires_grad_(False).eval()
        for key, parameter in model.named_parameters():
            if "bias" in key or "norm" in key:  # these start as zeros and ones, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
        return folder, model

    return save


def tiles_for(model, count=2):
    shape = (count, *[model.media.encoders["image"].image_size] * 2, 3)
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def encode(model, tile):
    item = MediaItem("image", {"pixels": tile[None].numpy()}, model.media.encoders["image"].max_rows)
    return EncoderCache(model).rows(Request(0, [], SamplingParams(1)), item)


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 2e-4), ("cpu", 0.01)])
@pytest.mark.parametrize("name", GEOMETRY)
def test_logprobs_match_transformers(saved, name, kernels, tolerance):
    folder, reference = saved(name)
    with open_engine(folder, kernels=kernels, enforce_eager=True) as engine:
        model = engine.model
        tiles, rows = tiles_for(model), model.media.encoders["image"].max_rows
        prompt = [5, *range(-1, -1 - rows, -1), 6, *range(-1 - rows, -1 - 2 * rows, -1), 7, 8]
        batch = make_batch([(list(range(16)), 0, len(prompt))], token_ids=prompt)
        batch = batch._replace(embeds=torch.cat([encode(model, tile) for tile in tiles]))
        logits = forward_logits(model, batch)
    pixel_values = ((tiles / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)[None]
    input_ids = torch.tensor([[IMAGE_TOKEN if token < 0 else token for token in prompt]])
    expected = reference(input_ids=input_ids, pixel_values=pixel_values).logits[0]
    torch.testing.assert_close(logits.log_softmax(-1), expected.log_softmax(-1), atol=tolerance, rtol=0)


def test_rows_have_the_same_bits_whatever_the_threads_the_rank_or_the_tile_before(saved):
    results = []
    for threads, group, before in [(1, SINGLE_RANK, 0), (2, ParallelGroup(1, 2), 1)]:
        kernels = CpuKernels(torch.float32, threads)
        model = build_model(saved("smolvlm")[0], kernels=kernels, group=group)
        tiles = tiles_for(model, 3)
        encode(model, tiles[before])
        results.append(encode(model, tiles[2]))
        kernels.close()
    assert torch.equal(*results)


def test_random_weights_have_a_tower(saved):
    with open_engine(saved("idefics3")[0], load_format="dummy", enforce_eager=True) as engine:
        first, second = (encode(engine.model, tile) for tile in tiles_for(engine.model))
    assert first.shape == (25, 64)
    assert first.isfinite().all()
    assert not torch.equal(first, second)


def test_another_text_model_is_refused_by_name(saved):
    with pytest.raises(StartupError, match="not a mixtral"):
        build_model(saved("idefics3")[0], {"text_config": {"model_type": "mixtral"}})
