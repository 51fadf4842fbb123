"""What every service needs to run: settings, errors, logs, tracing, health, transport and Redis."""
