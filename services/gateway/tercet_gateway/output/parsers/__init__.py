"""Splits a reply into reasoning, content and tool calls, as its tokens arrive."""
