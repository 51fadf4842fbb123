"""vLLM's routes for the stages of a request, each on its own: tokenize, render, generate and derender."""
