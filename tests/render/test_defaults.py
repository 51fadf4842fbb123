import pytest

from tercet.errors import StartupError
from tercet.model_files import ModelFiles
from tercet.settings import RenderSettings
from tercet_render import defaults


def test_generation_config(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 10, "max_position_embeddings": 8}')
    (tmp_path / "generation_config.json").write_text(
        '{"temperature": 0.6, "top_k": 0, "eos_token_id": [7, 8], "do_sample": true}'
    )

    def read(**flags):
        settings = RenderSettings(model=str(tmp_path), **flags)
        files = ModelFiles.fetch(settings, weights=False)
        assert defaults.eos_token_ids(files, 2) == [2, 7, 8]
        return {field.name: value for field, value in defaults.sampling_defaults(files, settings).ListFields()}

    assert read() == read(generation_config=str(tmp_path)) == {"temperature": 0.6, "top_k": 0}
    assert read(generation_config="vllm", override_generation_config={"top_p": 0.5}) == {"top_p": 0.5}
    for override in ({"top_p": 2}, {"num_beams": 2}):
        with pytest.raises(StartupError, match=min(override)):
            read(override_generation_config=override)
