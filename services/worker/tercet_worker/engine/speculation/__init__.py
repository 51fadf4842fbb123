"""Speculative decoding: one step verifies several draft tokens. No draft token can change an answer."""
