"""Transcription: a recording is cut into windows, each of which becomes a prompt for a model like Whisper."""
