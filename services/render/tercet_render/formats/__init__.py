"""Ways of turning a conversation into a prompt.

`factory` picks `jinja`, `harmony` or `mistral`, which all start from `messages`. `jinja` reads `template_files`, finds
their parsers by `detection` and runs them in a `sandbox`; `masking` and `strict_encoder` keep a caller's text as text,
and `tools_as_text` serves templates that know no tools.
"""
