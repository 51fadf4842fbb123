"""Tiny pooling checkpoints with tokenizers, and a way to have render prepare their inputs."""

import dataclasses
import functools
import json

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tercet.model.fetch import fetch_model
from tercet.runtime.settings import RenderSettings
from tercet.v1 import pooling_pb2 as pb
from tercet_render.pooling.preprocessor import PoolingPreprocessor
from tercet_render.renderer import Renderer
from tests.support.models import prose
from tests.support.pooling_models import save_tiny

_LOOP = (
    "{{ bos_token }}{{ task }}{{ tone }}{%% for m in messages %%}%s{%% endfor %%}{{ 'Re:' if add_generation_prompt }}"
)
TEMPLATES = {
    "flat": _LOOP % "{{ m.role }}: {{ m.content | trim }}</s>",
    "parts": _LOOP % "{{ m.role }} {{ m.content[0].text }}.\n",
}


def save_with_tokenizer(folder, family, template, auto_class="AutoModel"):
    """A cased WordPiece for BERT. Otherwise a byte-level BPE that opens each text, and pads with its last token."""
    corpus = [prose(50), "yes no " * 50, "ΟΔΟΣ οδος οδοσ ABCDEFGHIJKLMNOPQRSTUVWXYZ [:]"]
    if family == "bert":
        special = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
        inner = tokenizers.BertWordPieceTokenizer(lowercase=False)
        inner.train_from_iterator(corpus, 301, 1, special_tokens=list(special.values()), show_progress=False)
        inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        special["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        special = {"bos_token": "<s>", "pad_token": "</s>"}
        inner = tokenizers.ByteLevelBPETokenizer()
        inner.train_from_iterator(["yes", "no"] * 500 + corpus, 301, 1, False, list(special.values()))
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    backend = tokenizers.Tokenizer.from_str(inner.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATES.get(template), **special)
    tokenizer.save_pretrained(folder)
    save_tiny(folder, family, auto_class, num_labels=1)
    return folder


class Prepared:
    def __init__(self, model, spec=None, **flags):
        self.settings = RenderSettings(model=str(model), **flags)
        files = fetch_model(self.settings, weights=False)
        self.files = dataclasses.replace(files, pooling=dataclasses.replace(files.pooling, **spec or {}))
        self.renderer = Renderer(self.files, self.settings)
        self.preprocessor = PoolingPreprocessor(self.renderer, self.files, self.settings)

    @functools.cached_property
    def hf(self):
        return AutoTokenizer.from_pretrained(self.files.tokenizer_folder)

    def prepare(self, batch, **fitting):
        usual = {"context_len": 512, "keep_start": True, "add_special_tokens": True}
        fitting = pb.Fitting(tokenizer_fingerprint=self.files.tokenizer_fingerprint, **usual | fitting)
        return self.preprocessor.prepare(pb.PrepareRequest(fitting=fitting, **batch)).inputs

    def text(self, text, **fitting):
        return self.prepare({"sources": pb.Sources(sources=[pb.Source(text=text)])}, **fitting)[0].token_ids[:]

    def pair(self, query, document, max_tokens=0, copies=1, variables=None, **fitting):
        scoring = pb.Scoring(
            passages=[pb.Passage(text=query), pb.Passage(text=document, max_tokens=max_tokens)],
            pairs=[pb.Pair(query=0, document=1)] * copies,
            variables_json=json.dumps(variables or {}).encode(),
        )
        return self.prepare({"scoring": scoring}, **fitting)[0]
