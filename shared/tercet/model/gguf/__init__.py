"""GGUF files, without torch. Each is turned into an ordinary model's folder, which names the file as its weights."""
