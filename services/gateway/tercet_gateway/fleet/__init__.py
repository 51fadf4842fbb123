"""The render services and workers that a gateway can reach."""
