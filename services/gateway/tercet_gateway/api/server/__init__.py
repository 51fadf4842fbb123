"""The routes about the server itself: its health, models, adapters, fleet and web pages."""
