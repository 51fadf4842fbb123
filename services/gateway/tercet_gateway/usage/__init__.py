"""What each tenant, key and model has used on each day, kept in Redis or SQLite."""
