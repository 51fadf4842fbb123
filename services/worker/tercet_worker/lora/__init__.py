"""LoRA adapters: their files, read and checked in the gRPC process so that no step waits, and their device slots."""
