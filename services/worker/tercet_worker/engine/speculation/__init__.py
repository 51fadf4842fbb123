"""Speculative decoding: one step verifies several draft tokens. No draft token can change an answer.

The planner decides, by a cost model, how many draft tokens to ask of a proposer: `ngram` or `draft_model`.
"""
