"""Finds the IO processor plugin, and takes a request through its steps."""

import contextlib
import functools
import operator
import pkgutil
import secrets
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel

from tercet import plugins
from tercet.model.config import ModelConfig
from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.model_pb2 import TokenIds
from tercet.v1.worker_pb2 import PoolRequest, PoolResponse
from tercet_render.pooling.preprocessor import PoolingPreprocessor

_MAX_PROMPTS = 2048


def _construct(name: str, model: plugins.ModelInfo, renderer: plugins.TextRenderer) -> plugins.IOProcessor[Any]:
    installed = entry_points(group=plugins.ENTRY_POINT_GROUP)
    if name not in installed.names:
        others = ", ".join(sorted(installed.names)) or "none"
        raise StartupError(f"The IO processor plugin {name!r} is not installed; install it (found: {others}).")
    try:
        dotted = installed[name].load()()
        processor = None if dotted is None else pkgutil.resolve_name(dotted)(model, renderer)
    except Exception as error:
        raise StartupError(f"The IO processor plugin {name!r} cannot start: {error!r}.") from error
    if processor is None:
        raise StartupError(f"The IO processor plugin {name!r} has opted out; name another, or see what it needs.")
    if not isinstance(processor, plugins.IOProcessor):
        raise StartupError(f"The IO processor plugin {name!r} must derive from tercet.plugins.IOProcessor.")
    return processor


class PluginRunner:
    def __init__(self, name: str, model: ModelConfig, preprocessor: PoolingPreprocessor) -> None:
        assert model.pooling is not None
        self._preprocessor, self._task, self._output_size = preprocessor, model.pooling.task, model.pooling.output_size
        served_name, labels = model.served_names[0], model.pooling.labels
        info = plugins.ModelInfo(served_name, model.folder, model.hf_config, self._task, labels, model.max_model_len)
        self._processor = _construct(name, info, preprocessor.texts)

    def begin(self, start: pb.ProcessStart) -> tuple[PoolRequest, Callable[[PoolResponse], bytes]]:
        """The work for a worker, and the function that makes the reply of its outputs."""
        request_id = secrets.token_hex(16)
        with _refusing(ValueError, TypeError):
            parsed = self._processor.parse_data(orjson.loads(start.data_json))
        with _refusing(ValueError):
            made = self._processor.pre_process(parsed, request_id)
        prompts = [made] if isinstance(made, plugins.Prompt) else list(made)
        if not 1 <= len(prompts) <= _MAX_PROMPTS:
            raise InvalidRequest(f"data gives {len(prompts)} prompts; it must give 1 to {_MAX_PROMPTS}.", param="data")
        fields = {name: getattr(start, name) for name in ("dimensions", "use_activation") if start.HasField(name)}
        params = self._processor.merge_pooling_params(plugins.PoolingParams(**fields))
        if params.task not in ("plugin", self._task):
            raise InvalidRequest(f"The plugin asks for {params.task}; the model's task is {self._task}.", param="task")
        inputs = self._preprocessor.for_plugin(pb.Sources(sources=map(_source, prompts)), start.fitting)
        work = PoolRequest(inputs=inputs, dimensions=params.dimensions or 0, use_activation=params.use_activation)
        return work, functools.partial(self._finish, request_id, prompts, work)

    def _finish(self, request_id: str, prompts: list[plugins.Prompt], work: PoolRequest, pooled: PoolResponse) -> bytes:
        size = work.dimensions or self._output_size
        shape = (-1, size) if self._task.startswith("token_") else (size,)
        outputs = [
            plugins.PoolingOutput(prompt, pooled_input.token_ids[:], np.frombuffer(data, "<f4").reshape(shape))
            for prompt, pooled_input, data in zip(prompts, work.inputs, pooled.outputs, strict=True)
        ]
        with _refusing(ValueError):
            result = self._processor.post_process(outputs, request_id)
        return orjson.dumps(result, _plain, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


@contextlib.contextmanager
def _refusing(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise InvalidRequest(f"The plugin refused data: {error}", param="data") from error


def _source(prompt: plugins.Prompt) -> pb.Source:
    if isinstance(prompt.content, str):
        return pb.Source(text=prompt.content)
    return pb.Source(tokens=TokenIds(token_ids=map(operator.index, prompt.content)))


def _plain(value: Any) -> Any:
    """For what orjson does not write by itself, such as an array that is not contiguous."""
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else value.tolist()
