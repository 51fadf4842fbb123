"""Ways of turning a conversation into a prompt. `factory` picks `jinja`, `harmony` or `mistral`."""
