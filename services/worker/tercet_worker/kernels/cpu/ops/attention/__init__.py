"""Paged attention. Prefill and decode are the same arithmetic.

A sequence's keys are cut into segments at fixed positions. A query takes its softmax over each segment alone, and those
states are merged in order. So its bits are the same whether one task goes through all its segments, as for a long
prompt, or each segment is a task that it shares with other sequences' queries, as in decoding.
"""
