"""The render service: messages and text in, token ids out. Private: nothing here is a stable Python API.

`main` starts `service`, the gRPC shell around `renderer`. That has a `tokenizer` (`hf_tokenizer` or
`mistral_tokenizer`), one of `formats/`, `media/` for images, `grammars`, a decision's `labels` and the model's sampling
`defaults`. `pooling/` is a second service on the same renderer.
"""

__all__: list[str] = []
