"""The routes about the server itself: its health, models, adapters, fleet and API page."""
