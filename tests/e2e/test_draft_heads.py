"""vLLM's `--speculative-config` for a prediction layer and for an EAGLE-3 head, from the command line to the reply."""

import json
import shutil

import pytest

from tests.support.draft_heads import save_eagle3, save_with_prediction_layer
from tests.support.families import FAMILIES
from tests.support.processes import serve


@pytest.mark.parametrize("method", ["qwen3_next_mtp", "eagle3"])
def test_replies_are_those_without_drafts(tmp_path, quick_model, method):
    folder, asked = tmp_path / "model", {"method": method, "num_speculative_tokens": 2}
    if method == "eagle3":
        save_eagle3(FAMILIES["llama"](folder, vocab_size=49152), tmp_path / "head", layers=[0, 1], known=100)
        asked["model"] = str(tmp_path / "head")
    else:
        save_with_prediction_layer("qwen3_next", folder, vocab_size=49152)
    for path in quick_model.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    replies = []
    for config in asked, {"method": "none"}:
        with serve(tmp_path, "--max-model-len", 96, "--speculative-config", json.dumps(config), model=folder) as server:
            options = {"seed": 1, "max_tokens": 24, "logprobs": 1}
            rules = {}, {"guided_regex": "[ab]{20}"}
            replies.append([server.ready().complete("Ebb and", **options, **rule)["choices"] for rule in rules])
            assert ("Drafting with a head" in server.log) == (config is asked)
    assert replies[0] == replies[1]
