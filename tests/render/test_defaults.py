import json
import re

import pytest
from transformers import GenerationConfig

from tercet.model.fetch import fetch_model
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet_render import defaults


def test_generation_config(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 10, "max_position_embeddings": 8}')
    (tmp_path / "generation_config.json").write_text(
        '{"temperature": 0.6, "top_k": 0, "eos_token_id": [7, 8], "do_sample": true}'
    )

    def read(**flags):
        settings = RenderSettings(model=str(tmp_path), **flags)
        files = fetch_model(settings, weights=False)
        assert defaults.eos_token_ids(files, settings, 2) == [2, 7, 8]
        return {field.name: value for field, value in defaults.sampling_defaults(files, settings).ListFields()}

    assert read() == read(generation_config=str(tmp_path)) == {"temperature": 0.6, "top_k": 0}
    assert read(generation_config="vllm", override_generation_config={"top_p": 0.5}) == {"top_p": 0.5}
    for override in ({"top_p": 2}, {"num_beams": 2}):
        with pytest.raises(StartupError, match=min(override)):
            read(override_generation_config=override)


def described(folder, config, file="generation_config.json", **overrides):
    sizes = {"vocab_size": 10, "max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(sizes))
    (folder / file).write_text(json.dumps(sizes | config))
    settings = RenderSettings(model=str(folder), override_generation_config=overrides)
    files = fetch_model(settings, weights=False)
    return defaults.sampling_defaults(files, settings), defaults.eos_token_ids(files, settings, None)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_keys_are_read_from_either_file(tmp_path, file):
    config = {"do_sample": False, "temperature": 0.7, "eos_token_id": ["2", "7"], "stop_strings": "END"}
    config |= {"suppress_tokens": [7, 99], "bad_words_ids": [[2], [3], [4, 2]], "max_length": 30}
    read, eos = described(tmp_path, config, file)
    assert (read.HasField("temperature"), read.temperature, eos) == (True, 0, [2, 7])
    assert (read.stop_strings, read.max_length) == (["END"], 30)
    assert [banned.token_ids for banned in read.banned_sequences] == [[3], [4, 2], [7]]
    assert described(tmp_path, config, file, temperature=0.2)[0].temperature == 0.2


def test_only_the_operators_max_new_tokens_is_a_cap(tmp_path):
    assert described(tmp_path, {"max_new_tokens": 5})[0].max_tokens_cap == 0
    assert described(tmp_path, {}, max_new_tokens=5)[0].max_tokens_cap == 5


@pytest.mark.parametrize(
    "config",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"begin_suppress_tokens": [0]},
        {"forced_eos_token_id": 0},
        {"eos_token_id": "</s>"},
        {"bad_words_ids": [[10]]},
        {"stop_strings": [""]},
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_refused_by_name_until_it_is_overridden(tmp_path, config):
    with pytest.raises(StartupError, match=f"{min(config)}.*--override-generation-config"):
        described(tmp_path, config)
    assert described(tmp_path, config, **dict.fromkeys(config))[0].ListFields() == []


def test_transformers_own_defaults_are_taken(tmp_path):
    read, _ = described(tmp_path, GenerationConfig._get_default_generation_params(), "config.json")
    assert (read.temperature, read.max_length) == (0, 0)


def test_every_key_of_transformers_is_applied_refused_or_known_to_change_no_answer():
    harmless = re.compile(
        "^_|^output_|^return_|cache|compile|assistant|lookbehind|_version|^(pad|bos|decoder_start)_token_id"
        "|use_mtp|speculation_type|prompt_lookup|max_matching|continuous_batching|low_memory|prefill_chunk"
        "|renormalize_logits|remove_invalid_values|num_return_sequences"
        "|early_stopping|^length_penalty|diversity_penalty|num_beam_groups"  # only with num_beams
    )
    left = (
        GenerationConfig().to_dict().keys()
        - defaults._GenerationConfig.model_fields.keys()
        - defaults._UNSUPPORTED.keys()
    )
    assert [key for key in left if not harmless.search(key)] == []
