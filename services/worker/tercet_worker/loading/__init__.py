"""From a checkpoint and settings to an engine."""
