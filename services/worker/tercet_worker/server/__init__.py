"""The gRPC service, and translation from the protos."""
