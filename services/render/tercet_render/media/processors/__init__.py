"""How each family of models scales, samples and frames its media, as its processor in transformers does."""
