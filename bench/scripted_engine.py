"""An engine process with the real scheduler, prefix cache and grammars, and a script in place of the model.

The script is a JSON file of `[cue, reply]` pairs, and is read anew for each request. A request gets the reply whose cue
stands last in its prompt. A reply that the request's grammar does not allow is an error.
"""

import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from tercet_worker.engine.messages import FinishReason, RequestOutput
from tercet_worker.engine.scheduler import Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import ChunkResult
from tercet_worker.executor import ipc
from tercet_worker.executor.channel import FOREVER, Channel
from tercet_worker.structured_output.base import GuideError
from tercet_worker.structured_output.guidance import GuideCompiler

_IDLE_STEP_S = 0.25


class ScriptedEngine:
    def __init__(self, script: Path, tokenizer_folder: Path, config: SchedulerConfig) -> None:
        self.scheduler, self._script = Scheduler(config), script
        self._tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
        self._compiler = GuideCompiler(tokenizer_folder, self._tokenizer.get_vocab_size())
        self._replies: dict[int, Iterator[int]] = {}
        self._refused: list[RequestOutput] = []

    def handle(self, message: ipc.EngineInput) -> None:
        for new in message.new_requests:
            request = new.request
            prompt = self._tokenizer.decode(list(request.prompt_token_ids), skip_special_tokens=False)
            _, reply = max(json.loads(self._script.read_text()), key=lambda pair: prompt.rfind(pair[0]))
            token_ids = self._tokenizer.encode(reply, add_special_tokens=False).ids
            try:
                if new.guide:
                    self._compiler.submit(new.guide, token_ids).result()
            except GuideError as error:
                self._refused.append(RequestOutput(request.id, finish_reason=FinishReason.ERROR, error=str(error)))
            else:
                self._replies[request.id] = iter([*token_ids, min(request.sampling.stop_token_ids)])
                self.scheduler.add(request)
        for request_id in message.aborts:
            self.scheduler.abort(request_id)

    def step(self) -> ipc.EngineOutput:
        chunks = self.scheduler.schedule()
        token_ids = (next(self._replies[chunk.sequence.request.id]) if chunk.samples else None for chunk in chunks)
        outputs = self.scheduler.update_from_output(chunks, [ChunkResult(token_id) for token_id in token_ids])
        outputs, self._refused = outputs + self._refused, []
        self.scheduler.kv_cache_manager.take_events()  # they are for choosing among workers
        return ipc.EngineOutput(outputs, self.scheduler.stats, [], [])


def serve(client: Channel, script: Path) -> None:
    [(init, _)] = client.receive(FOREVER)
    model, block_size = init.config.model, init.config.block_size
    context_len = model.max_model_len
    config = SchedulerConfig(context_len, 4 * context_len // block_size, block_size, 16, context_len)
    engine = ScriptedEngine(script, model.tokenizer_folder, config)
    client.send(ipc.EngineReady(config, 1, "scripted", "scripted", {}, ()))
    while True:
        for message in client.receive(_IDLE_STEP_S if engine.scheduler.idle else 0):
            engine.handle(message)
        client.send(engine.step())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError, EOFError):  # its worker has gone
        serve(Channel(int(sys.argv[2])), Path(sys.argv[1]))
