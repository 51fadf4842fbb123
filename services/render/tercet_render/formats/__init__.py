"""Ways of turning a conversation into a prompt."""
