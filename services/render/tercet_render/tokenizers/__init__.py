"""Text to token ids, with transformers or mistral-common. `masking` and `strict_encoder` keep control tokens out."""
