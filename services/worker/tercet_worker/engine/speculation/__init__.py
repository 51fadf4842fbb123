"""Guessing a sequence's next tokens, so that one step can check several. No guess can change a token.

By their `costs`, `speculator` decides how many to ask of a `proposer`, which is `lookup` or `draft`.
"""
