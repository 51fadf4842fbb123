"""The render service: messages and text in, token ids out. Private: nothing here is a stable Python API.

Imports run down this list: `main`; `service`, the gRPC shell; `pooling/`; `renderer`; its parts `defaults`, `grammars`,
`labels` and `media/`; `formats/`; `tokenizers/`; `templates/`; `messages`.
"""

__all__: list[str] = []
