"""Chooses a request's version, and has it remembered for the conversation's next turn."""

from collections.abc import Callable, Iterator, Sequence

from tercet.v1.model_pb2 import Task
from tercet_gateway.catalog.affinity import Affinity
from tercet_gateway.catalog.catalog import Catalog
from tercet_gateway.catalog.conversations import Reply, Turn
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.request import Conversation, GenerationRequest, PromptSource
from tercet_gateway.serving.offload import offload

_MAX_CHOICES = 8  # of one request's, whose replies are remembered


class VersionChoice:
    """One request's. Only the first call that chooses counts, and for a name with no versions none does anything."""

    def __init__(self, catalog: Catalog, affinity: Affinity, owner: str) -> None:
        self._catalog, self._affinity, self._owner = catalog, affinity, owner
        self._turn: Turn | None = None
        self._version, self._replies = "", dict[int, Reply]()

    async def for_request(self, request: GenerationRequest, earlier: str | None = None) -> None:
        """`earlier` is the version that is known to have made the conversation's last reply."""
        # Token ids and embeddings mean something only to the version that /tokenize answers for.
        if all(isinstance(prompt, str | Conversation) for prompt in request.prompts) and not request.embeds:
            await self.for_content(request.params.model, request.task, request.prompts, earlier)

    async def for_content(
        self, requested: str | None, task: Task.ValueType, content: Sequence[PromptSource], earlier: str | None = None
    ) -> None:
        if self._turn or not (target := self._catalog.versions_of(requested, (task,))):
            return
        # An adapter may be missing from a session's version, and must not take the session with it.
        scope = "\0".join([self._owner, target.group, target.name if target.adapters else ""]).encode()
        turn = self._turn = await offload(_turn_of, scope, self._catalog.hints.session, content)
        if earlier not in target.weights:
            earlier = await self._affinity.recall(turn.lookup_keys)
        if earlier is None and turn.earlier_keys and self._affinity.is_complete:
            earlier = self._catalog.untracked_version(target)
        self._version = self._catalog.choose(requested, (task,), turn.opening, earlier)

    def begin(self) -> Callable[[Delta], None] | None:
        """The request is admitted. Gives what is to see its reply."""
        if self._turn is None:
            return None
        self._affinity.remember(self._turn.start_keys, self._version)
        return self._observe if self._turn.history else None

    def _observe(self, delta: Delta) -> None:
        assert self._turn
        if delta.index < _MAX_CHOICES:
            if (reply := self._replies.get(delta.index)) is None:
                reply = self._replies[delta.index] = Reply(self._turn.begun)
            reply.add(delta.parsed)
            if delta.finish_reason:
                self._affinity.remember(self._turn.end_keys(reply), self._version)


def _turn_of(scope: bytes, session: str, content: Sequence[PromptSource]) -> Turn:
    if len(content) == 1 and isinstance(content[0], Conversation):
        return Turn.of(scope, session, content[0])

    def pieces() -> Iterator[bytes]:
        for one in content:
            if isinstance(one, Conversation):
                yield Turn.of(scope, "", one).opening
            else:
                yield one if isinstance(one, bytes) else str(one).encode()

    return Turn.alone(scope, session, pieces())
