# A 32B model whose long prompts are read by workers of their own, so that they do not hold up running streams.
# Each role scales by its own load, which needs KEDA and the Prometheus Operator.
models:
  chat:
    model: Qwen/Qwen3-32B
    flags:
      served-model-name: chat
      max-model-len: 32768
    worker: # these have the role decode
      profile: gpu
      flags:
        tensor-parallel-size: 2
        kv-offloading-size: 32 # GiB, of the memory below
      resources:
        requests: {cpu: 8, memory: 96Gi}
      autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 4}
      cache: {persistent: true, size: 100Gi, storageClassName: shared-files} # one of yours that offers ReadWriteMany
      kvCacheDir: {persistent: true, size: 1Ti, storageClassName: shared-files} # for both roles
    prefill: # all that is under `worker`, but for these
      enabled: true
      flags:
        tensor-parallel-size: 1
      resources:
        requests: {cpu: 4}
      autoscaling: {minReplicas: 1, tokensPerWorker: 32768}

monitoring:
  prometheusUrl: http://prometheus-operated.monitoring:9090
  serviceMonitors: {enabled: true, labels: {release: kube-prometheus-stack}}
