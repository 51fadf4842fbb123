"""One streamed answer, shown as it comes. Its text goes to standard output, and its reasoning to standard error."""

import sys
import time
from typing import Any

from tercet.cli.terminal import screen


class Answer:
    def __init__(self) -> None:
        self.text = ""
        self.finish_reason: str | None = None
        self._tokens = 0
        self._asked = time.perf_counter()
        self._first: float | None = None
        self._last = 0.0
        self._reasoning = False
        self._shown = ""  # the last piece of the part, reasoning or text, that is being written

    def take(self, event: Any) -> None:
        if usage := event.get("usage"):
            self._tokens = int(usage["completion_tokens"])
        for choice in event["choices"]:
            if choice.get("index"):
                continue
            delta, self.finish_reason = choice["delta"], choice.get("finish_reason") or self.finish_reason
            reasoning, text = delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content")
            if reasoning or text or self.finish_reason:
                self._last = time.perf_counter()
                self._first = self._first or self._last
            if reasoning:
                self._show(reasoning, reasoning=True)
            if text:
                self.text += text
                self._show(text, reasoning=False)

    def end_part(self) -> None:
        """So that whatever comes next starts a line."""
        if self._shown and not self._shown.endswith("\n"):
            self._write("\n")
        if self._reasoning:
            screen.aside("")
        self._shown, self._reasoning = "", False

    def figures(self) -> str:
        parts = [f"{self._tokens} token{'s' * (self._tokens != 1)}"] if self._tokens else []
        if self._first:
            parts.append(f"first token in {self._first - self._asked:.2f} s")
            if self._tokens > 1 and self._last > self._first:
                parts.append(f"{(self._tokens - 1) / (self._last - self._first):.1f} tokens/s")
        if self.finish_reason == "length":
            parts.append("cut off by --max-tokens or the context")
        return f"[{', '.join(parts)}]"

    def _show(self, piece: str, *, reasoning: bool) -> None:
        if reasoning != self._reasoning:
            self.end_part()
            self._reasoning = reasoning
            if reasoning:
                screen.aside("Reasoning:")
        if piece := screen.harmless(piece):
            self._shown = piece
            self._write(piece)

    def _write(self, piece: str) -> None:
        if self._reasoning:
            screen.aside(piece, end="")
        else:
            sys.stdout.write(piece)
            sys.stdout.flush()
