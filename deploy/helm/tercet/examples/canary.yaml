# A new checkpoint on a tenth of the conversations with "chat". To go forward or back, change the two weights.
models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    weight: 90
    flags:
      served-model-name: chat
    worker:
      replicas: 2
  chat-v2:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    weight: 10
    flags:
      served-model-name: chat@v2
