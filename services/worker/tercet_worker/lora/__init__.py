"""LoRA adapters on the gRPC side of a worker: found, read and checked here, so that no step waits for a disk.

`library` follows the `manifest`, gets files from `sources`, and has `peft_format` check them, with
`peft_config` and against `base_weights`.
"""
