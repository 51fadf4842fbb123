"""GGUF files, without torch. Each is turned into an ordinary model's folder, which says where its tensors are.

Importing the `gguf` package is slow, so only `header` and the modules above it do, and `folder` imports those only if
it has to write the folder.
"""
