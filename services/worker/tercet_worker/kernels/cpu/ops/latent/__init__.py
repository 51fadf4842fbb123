"""Latent attention, and the indexer that makes it sparse."""
