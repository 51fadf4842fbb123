"""Small models that draft tokens from a decoder's own hidden states: its prediction layer, or an EAGLE-3 head."""
