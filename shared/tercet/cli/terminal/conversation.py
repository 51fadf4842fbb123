"""A chat's history, and the request that adds to it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from tercet.cli.terminal import screen
from tercet.cli.terminal.answer import Answer
from tercet.cli.terminal.client import Client, Failure

_MODELS, _CHAT = "/v1/models", "/v1/chat/completions"


def choose_model(client: Client, named: str | None) -> str:
    """It asks even when one is named, so that a wrong address, key or name shows before the user has typed."""
    with client.expecting(_MODELS):
        tasks = {str(card["id"]): card.get("task") for card in client.get(_MODELS)["data"]}
    if not tasks:
        raise Failure(f"{client.url} is not ready: it has found no model yet.")
    if named:
        if named not in tasks:
            raise Failure(f"{client.url} has no model {named}; it serves {', '.join(tasks)}.")
        return named
    if not any(tasks.values()):
        raise Failure(f"{client.url} does not look like Tercet (its models state no task); give --model-name.")
    if (first := next((name for name, task in tasks.items() if task == "generate"), None)) is None:
        raise Failure(f"{client.url} has no model that generates text; it serves {', '.join(tasks)}.")
    return first


@dataclass
class Conversation:
    client: Client
    fields: dict[str, Any]  # of every request
    system_prompt: str | None
    timeout_s: float
    show_figures: bool
    exchanges: list[tuple[str, str]] = field(default_factory=list)

    def ask(self, question: str) -> None:
        """After a Failure the history is as it was. After Ctrl-C it has as much of the answer as had come."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body, answer = self.fields | streaming | {"messages": self._messages(question)}, Answer()
        try:
            with contextlib.closing(self.client.events(_CHAT, body, self.timeout_s)) as events:
                for event in events:
                    with self.client.expecting(_CHAT):
                        answer.take(event)
        except KeyboardInterrupt:
            self._keep(question, answer)
            raise
        finally:
            answer.end_part()
        if not answer.finish_reason:
            raise Failure(f"{self.client.url} hung up before the end of its reply.")
        self._keep(question, answer)
        if self.show_figures:
            screen.aside(answer.figures())

    def _keep(self, question: str, answer: Answer) -> None:
        if answer.text:  # some templates refuse an empty turn
            self.exchanges.append((question, answer.text))

    def _messages(self, question: str) -> list[dict[str, str]]:
        turns = [] if self.system_prompt is None else [("system", self.system_prompt)]
        for asked, answered in self.exchanges:
            turns += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", question)]]
