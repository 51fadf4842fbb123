# A small model on a cluster of one small node. It requests 1.25 cores and 2.7 GiB in all.
# The worker's volume keeps its weights and compiled kernels, so that a Pod which replaces it starts warm.
models:
  chat:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    render:
      resources:
        requests: {cpu: 100m, memory: 512Mi}
    worker:
      flags:
        kv-cache-memory-bytes: 512M
      resources:
        requests: {cpu: 1, memory: 2Gi}
      cache: {persistent: true, size: 5Gi, accessMode: ReadWriteOnce}

gateway:
  replicas: 1
  resources:
    requests: {cpu: 150m, memory: 192Mi}

redis:
  bundled: false # one gateway keeps its limits exactly without it
