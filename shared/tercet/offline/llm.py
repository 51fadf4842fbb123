"""The class that scripts use."""

import array
import base64
import functools
import itertools
import os
import random
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from tercet.cli.main import allow_many_files
from tercet.offline import beams, generation, inputs, model_files, outputs, pooling
from tercet.offline.adapters import Adapters
from tercet.offline.client import Client, Session, UseTqdm, naming, progress_bar
from tercet.offline.inputs import Prompt
from tercet.offline.keywords import EngineArgs
from tercet.offline.params import BeamSearchParams, Json, LoRARequest, PoolingParams, SamplingParams, sampling_fields
from tercet.offline.server import Server

_Result = TypeVar("_Result")
_Prompts = Prompt | Sequence[Prompt]
_Sampling = SamplingParams | Sequence[SamplingParams] | None
_Pooling = PoolingParams | Sequence[PoolingParams] | None
_Lora = LoRARequest | Sequence[LoRARequest | None] | None
_PROMPT_KEYS = "prompt", "prompt_token_ids", "cache_salt"
_MEDIA_KEYS = "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs"
_UNSUPPORTED = {
    *("llm_engine", "model_config", "renderer", "collective_rpc", "apply_model", "set_tokenizer", "get_world_size"),
    *("enqueue", "enqueue_chat", "wait_for_completion", "sleep", "wake_up", "reset_prefix_cache", "reset_mm_cache"),
    *("get_metrics", "start_profile", "stop_profile", "init_weight_transfer_engine", "update_weights"),
}


class LLM:
    """A model, served for this object alone until it is closed or collected, or the script ends.

    The keywords are the flags of `tercet serve`, with underscores. Any thread may call it, and several at once.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **flags: Any) -> None:
        allow_many_files()
        self._server = Server({"model": model, "seed": seed, **flags})
        self._close = weakref.finalize(self, self._server.close)
        self._client = Client(self._server)
        self._adapters = Adapters(self._client, self._server.settings["lora_dir"])
        self._context_len: int = self._client.ask("/v1/models")["data"][0]["max_model_len"]
        # Drawn here, in the prompts' order. The gateway would draw them in the order of arrival.
        self._seeds = random.Random(self._server.settings["seed"])
        self._request_ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            cause = "is not supported by Tercet" if name in _UNSUPPORTED else "does not exist"
            raise AttributeError(f"LLM.{name} {cause}.", name=name, obj=self)

    def close(self) -> None:
        """Returns once the model's processes have ended, and their memory is free."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: _Prompts,
        sampling_params: _Sampling = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: _Lora = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Json | None = None,
        mm_processor_kwargs: Json | None = None,
    ) -> list[outputs.RequestOutput]:
        """Continues each prompt. The results are in the prompts' order."""
        items = inputs.read_prompts(prompts, (*_PROMPT_KEYS, *_MEDIA_KEYS, "prompt_embeds"))
        items = [{"mm_processor_kwargs": mm_processor_kwargs} | item for item in items]
        jobs = self._jobs(len(items), sampling_params, lora_request)
        for job, item, rank in zip(jobs, items, inputs.for_each(priority, len(items), "priority"), strict=True):
            job.common |= {"priority": rank, "cache_salt": item.get("cache_salt")}
        generation.render_prompts(self._client, jobs, items, inputs.tokenization_fields(tokenization_kwargs))
        return generation.run(self._client, jobs, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: _Sampling = None,
        use_tqdm: UseTqdm = True,
        lora_request: _Lora = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Json] | None = None,
        chat_template_kwargs: Json | None = None,
        tokenization_kwargs: Json | None = None,
        mm_processor_kwargs: Json | None = None,
    ) -> list[outputs.RequestOutput]:
        """Answers one conversation, or each of a list. Reasoning and tool calls stay in the text."""
        if chat_template_content_format != "auto":
            raise ValueError("chat_template_content_format cannot be set for one call; give it to LLM().")
        chats = [messages] if messages and isinstance(messages[0], Mapping) else messages
        options = inputs.tokenization_fields(tokenization_kwargs) | {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        jobs = self._jobs(len(chats), sampling_params, lora_request)
        generation.render_chats(self._client, jobs, chats, options, use_tqdm)
        return generation.run(self._client, jobs, use_tqdm)

    def beam_search(
        self,
        prompts: _Prompts,
        params: BeamSearchParams,
        lora_request: _Lora = None,
        use_tqdm: UseTqdm = False,
        concurrency_limit: int | None = None,
    ) -> list[outputs.BeamSearchOutput]:
        """The likeliest continuations of each prompt. `concurrency_limit` is how many prompts are searched at once."""
        if concurrency_limit is not None and concurrency_limit < 1:
            raise ValueError("concurrency_limit must be at least 1.")
        items, step = inputs.read_prompts(prompts, _PROMPT_KEYS), beams.step_params(params)
        if 0 <= (most := self._server.settings["max_logprobs"]) < 2 * params.beam_width:
            raise ValueError(f"A beam_width over {most // 2} needs an LLM whose max_logprobs is twice that width.")
        jobs = self._jobs(len(items), step, lora_request)
        for job, item in zip(jobs, items, strict=True):
            job.common["cache_salt"] = item.get("cache_salt")
        generation.render_prompts(self._client, jobs, items, {})
        return beams.run(
            self._client, jobs, params, self._tokenizer, self._context_len, use_tqdm=use_tqdm, at_once=concurrency_limit
        )

    def embed(
        self,
        prompts: _Prompts,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: _Pooling = None,
        lora_request: None = None,
        tokenization_kwargs: Json | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[outputs.EmbeddingRequestOutput]:
        """A vector for each prompt."""
        given = {"truncate_prompt_tokens": truncate_prompt_tokens, "encoding_format": "base64"}
        found = self._pool(
            "/v1/embeddings", prompts, use_tqdm, pooling_params, lora_request, tokenization_kwargs, given
        )
        vectors = (array.array("f", base64.b64decode(one["embedding"])).tolist() for one in found)
        return self._results(outputs.EmbeddingRequestOutput, map(outputs.EmbeddingOutput, vectors), found)

    def classify(
        self,
        prompts: _Prompts,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: _Pooling = None,
        lora_request: None = None,
        tokenization_kwargs: Json | None = None,
    ) -> list[outputs.ClassificationRequestOutput]:
        """The probability of each class, for each prompt."""
        found = self._pool("/classify", prompts, use_tqdm, pooling_params, lora_request, tokenization_kwargs, {})
        classes = (outputs.ClassificationOutput(one["probs"]) for one in found)
        return self._results(outputs.ClassificationRequestOutput, classes, found)

    def encode(
        self,
        prompts: _Prompts,
        pooling_params: _Pooling = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: None = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Json | None = None,
    ) -> list[outputs.PoolingRequestOutput[outputs.PoolingOutput]]:
        """Whatever the model's pooler gives, as a tensor; for a task on tokens it has a row for each."""
        import torch

        given = {"task": pooling_task}
        found = self._pool("/pooling", prompts, use_tqdm, pooling_params, lora_request, tokenization_kwargs, given)
        tensors = (outputs.PoolingOutput(torch.tensor(one["data"], dtype=torch.float32)) for one in found)
        return self._results(outputs.PoolingRequestOutput, tensors, found)

    def reward(self, prompts: _Prompts, /, **options: Any) -> list[outputs.PoolingRequestOutput[outputs.PoolingOutput]]:
        """`encode` for the task `token_classify`."""
        return self.encode(prompts, pooling_task="token_classify", **options)

    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        tokenization_kwargs: Json | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: None = None,
    ) -> list[outputs.ScoringRequestOutput]:
        """Scores one query against each document, or each query against the document in its place."""
        _refuse_adapter(lora_request)
        if chat_template is not None:
            raise ValueError("chat_template cannot be set for one call of score; give it to LLM().")
        pairs = pooling.pairs(data_1, data_2)
        options = pooling.options_for_each(
            pooling_params, len(pairs), tokenization_kwargs, truncate_prompt_tokens=truncate_prompt_tokens
        )
        found = pooling.run(self._client, "/score", pairs, options, use_tqdm)
        scores = (outputs.ScoringOutput(one["score"]) for one in found)
        return self._results(outputs.ScoringRequestOutput, scores, found)

    @overload
    def decide(self, bodies: Mapping[str, Any] | None = None, /, **fields: Any) -> Json: ...
    @overload
    def decide(self, bodies: Sequence[Mapping[str, Any]], /, **fields: Any) -> list[Json]: ...
    def decide(
        self, bodies: Any = None, /, *, use_tqdm: UseTqdm = True, lora_request: _Lora = None, **fields: Any
    ) -> Json | list[Json]:
        """The answer of `POST /v1/systemone` to one body, or to each of a list. Keywords are fields of every body."""
        is_one = bodies is None or isinstance(bodies, Mapping)
        items = [bodies or {}] if is_one else list(bodies)
        if not all(isinstance(item, Mapping) for item in items):
            raise TypeError("decide takes bodies such as {'state': ...}, or one body's fields as keywords.")
        models = self._models(inputs.for_each(lora_request, len(items), "lora_request"))

        async def ask(session: Session, index: int) -> Json:
            with naming(index, len(items)):
                answer: Json = await session.ask("/v1/systemone", {"model": models[index], **fields, **items[index]})
            bar.update()
            return answer

        with progress_bar(not is_one and use_tqdm, len(items)) as bar:
            answers = self._client.map(ask, range(len(items)))
        return answers[0] if is_one else answers

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of a call that gives none: the model's generation config, and 16 tokens unless that has a limit."""
        body = {"prompt": [0], "max_tokens": self._context_len}  # so that `min_tokens` is not cut to 16
        [rendered] = self._client.ask("/v1/completions/render", body)
        params = SamplingParams(**rendered["sampling_params"])
        params.max_tokens = self._max_new_tokens or max(16, params.min_tokens)
        return params

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model. It is the script's own copy, so changing it changes no prompt."""
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return model_files.load_tokenizer(self._server.settings)

    @functools.cached_property
    def _max_new_tokens(self) -> int | None:
        return model_files.max_new_tokens(self._server.settings)

    def _results(self, kind: Callable[..., _Result], values: Iterable[Any], found: list[Json]) -> list[_Result]:
        pairs = zip(values, found, strict=True)
        return [kind(next(self._request_ids), value, one["token_ids"]) for value, one in pairs]

    def _models(self, loras: list[LoRARequest | None]) -> list[str | None]:
        self._server.check()
        names = {lora: self._adapters.name(lora) for lora in dict.fromkeys(loras) if lora}
        return [names[lora] if lora else None for lora in loras]

    def _jobs(self, count: int, sampling_params: _Sampling, lora_request: _Lora) -> list[generation.Job]:
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params, loras = (
            inputs.for_each(given, count, "sampling_params"),
            inputs.for_each(lora_request, count, "lora_request"),
        )
        if not all(isinstance(one, SamplingParams) for one in params):
            raise TypeError("sampling_params must be tercet's SamplingParams, or a list of them.")
        distinct = {id(one): one for one in params}
        fields = {key: sampling_fields(one, self._context_len) for key, one in distinct.items()}
        jobs = []
        for one, lora, model in zip(params, loras, self._models(loras), strict=True):
            seed = self._seeds.getrandbits(63) if one.seed in (None, -1) else one.seed
            jobs.append(generation.Job(next(self._request_ids), fields[id(one)], {"model": model}, seed, lora))
        return jobs

    def _pool(
        self,
        path: str,
        prompts: _Prompts,
        use_tqdm: UseTqdm,
        params: _Pooling,
        lora_request: None,
        tokenization: Json | None,
        given: Json,
    ) -> list[Json]:
        _refuse_adapter(lora_request)
        items = inputs.read_prompts(prompts, _PROMPT_KEYS)
        options = pooling.options_for_each(params, len(items), tokenization, **given)
        options = [own | {"cache_salt": item.get("cache_salt")} for own, item in zip(options, items, strict=True)]
        sources = [{"input": item.get("prompt_token_ids", item.get("prompt"))} for item in items]
        return pooling.run(self._client, path, sources, options, use_tqdm)


def _refuse_adapter(lora_request: object) -> None:
    if lora_request:
        raise ValueError("lora_request is not supported for pooling models.")
