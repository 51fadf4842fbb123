"""OpenAI's transcriptions and translations."""
