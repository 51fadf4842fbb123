"""Grammars that hold a reply to a constraint, or its tool calls to their schemas, in the format of its model."""
