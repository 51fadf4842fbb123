"""Who may start: limits on queued work, shared through Redis or kept in memory."""
