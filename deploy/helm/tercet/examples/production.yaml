# A fleet that scales itself. It needs metrics-server, the Prometheus Operator, KEDA, the Gateway API and a Redis.
# It generates no secret, so it renders the same every time, as Argo CD needs.
secrets:
  apiKey: {name: llm-keys}
  grpcToken: {name: llm-keys}
  redisPassword: {name: llm-keys}
  tenants: {name: llm-tenants}

redis:
  url: redis://redis.databases:6379

gateway:
  autoscaling: {enabled: true, minReplicas: 3}
render:
  autoscaling: {enabled: true}

models:
  chat:
    model: Qwen/Qwen3-8B
    flags:
      served-model-name: chat
    worker:
      profile: gpu
      flags:
        deterministic: true # a stream that resumes on another worker goes on as it would have
      resources:
        requests: {cpu: 4, memory: 24Gi}
      autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 16}
      cache: {persistent: true, size: 50Gi, storageClassName: shared-files}

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: edge, sectionName: https}]
  hostnames: [llm.example.com]

networkPolicy:
  clients:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: edge}}
  scrapers:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  restrictEgress: true
  egress:
    - ports: [{port: 443}] # Hugging Face
    - ports: [{port: 6379}]
      to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: databases}}

monitoring:
  prometheusUrl: http://prometheus-operated.monitoring:9090
  serviceMonitors: {enabled: true, labels: {release: kube-prometheus-stack}}
  alerts: {enabled: true, labels: {release: kube-prometheus-stack}}
  dashboard: {enabled: true}
