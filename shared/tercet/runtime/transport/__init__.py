"""gRPC between the services: servers, channels, what a call carries, and health checks."""
