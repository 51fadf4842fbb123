# A 235B mixture of experts, on two workers of two machines each, with four 80 GB GPUs in each machine.
# The cluster needs the LeaderWorkerSet controller: https://lws.sigs.k8s.io
models:
  chat:
    model: Qwen/Qwen3-235B-A22B
    flags:
      max-model-len: 32768
    worker:
      profile: gpu
      replicas: 2
      flags:
        nnodes: 2 # Pods in each worker
        pipeline-parallel-size: 2
        tensor-parallel-size: 4 # GPUs in each stage
        enable-expert-parallel: true
      resources: # of each Pod
        requests: {cpu: 12, memory: 128Gi}
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
      shmSize: 8Gi
      startupSeconds: 7200
      cache: # or every Pod downloads 470 GB each time its worker restarts
        persistent: true
        size: 600Gi
        storageClassName: shared-files # one of yours that offers ReadWriteMany
