"""Continuous batching over a paged cache. It knows no transport, no text and no particular device.

`engine` takes and gives `messages`. In each step `scheduler` plans chunks of each `sequence` over `blocks`, `runner` or
`pooling_runner` computes them (with `inputs`, `given_rows`, `adapter_slots`), and `sampler` draws tokens (with
`adjustments`, `logprobs`). `speculation/` adds rows of guesses.
"""
