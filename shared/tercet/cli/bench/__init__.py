"""`tercet bench`: puts a load on any OpenAI server, and measures it."""
