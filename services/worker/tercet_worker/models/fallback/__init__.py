"""Models with no native family, run by the modules of transformers."""
