"""Continuous batching over a paged cache. It knows no transport, no text and no particular device.

Start at `Engine.step`: the scheduler picks a chunk of each sequence, a model runner computes the chunks and samples,
and the scheduler turns the results into outputs.
"""
