# Every `flags` map takes a service's command-line flags without their dashes, as in `max-model-len: 8192`.
# A name that the service does not know is rejected, as is any other unknown key.

image:
  # The REGISTRY of `make images`. No images are published, so `localhost` serves only nodes that have them already.
  registry: localhost
  # The TAG of `make images`. By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Each entry gets a render Deployment and a worker Deployment, named after its key.
# With no entry, the chart serves HuggingFaceTB/SmolLM2-360M-Instruct under the key `default`.
models: {}
#  chat:
#    model: Qwen/Qwen3-8B  # a Hugging Face name, or a folder in one of `volumes`
#    flags:                # those that render and worker must agree on
#      served-model-name: chat
#      max-model-len: 16384
#    weight: 90            # percent of new conversations, among the entries that are served as chat or chat@VERSION
#    volumes: []           # for both render and worker
#    volumeMounts: []
#    render: {}            # anything under `render` below, for this model alone. Maps merge, and lists replace.
#    worker:               # the same for `worker`
#      profile: gpu
#    prefill:              # and for `prefill`
#      enabled: true

# For all three services, such as log-level and otlp-traces-endpoint.
flags: {}
# For all three services, such as HTTPS_PROXY. A value is text, or {valueFrom: ...}.
env: {}

# Values never hold a secret. Each of these names a Secret in the release's namespace, and a key in it.
secrets:
  # The chart generates these three where they have no name, and keeps them across upgrades. That needs a live
  # cluster, so `helm template`, and Argo CD with it, is refused unless all three are named.
  apiKey: {name: "", key: api-key} # one key, or several between commas
  grpcToken: {name: "", key: grpc-token}
  redisPassword: {name: "", key: redis-password} # generated for the bundled Redis only
  # In place of redis.url, for a URL with a password in it.
  redisUrl: {name: "", key: redis-url}
  # For gated and private models.
  hfToken: {name: "", key: token}
  # A tenants file, with more keys and their limits. Changes apply with no restart.
  tenants: {name: "", key: tenants.yaml}
# Generate secrets with no cluster to read the last ones from. Every rendering then has new keys.
generateSecretsOffline: false

# Allow an Ingress with no TLS Secret, or a Service that is reached from outside with no certificate in the gateway.
# Keys and prompts then travel in the clear, unless something else in front ends TLS.
allowPlainHttp: false

gateway:
  # Whether clients need a key. Without, anyone who can reach the gateway is an admin.
  auth: true
  flags:
    shutdown-timeout: 300 # streams that outlast it are cut, so allow for the longest reply
  # Ignored under autoscaling. With null, the count is left to whoever scales the Deployment.
  replicas: 2
  # A HorizontalPodAutoscaler, which needs metrics-server.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    cpuUtilization: 70 # percent of the request
    behavior: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi} # a gateway is one thread
    limits: {memory: 2Gi}
  service:
    type: ClusterIP
    port: 80
    annotations: {}

  # `render` and `worker` take all the keys from here to the end of this section too.
  # A whole image reference, such as one with a digest, in place of the one that `image` gives.
  image: ""
  # How long a Pod may take to start before it is restarted.
  startupSeconds: 120
  # How long a Pod that is told to stop goes on serving, while proxies learn of it. Then comes SIGTERM, and the drain.
  # The grace period is worked out from this and shutdown-timeout.
  preStopSeconds: 10
  minReadySeconds: 0
  # By default a new Pod starts before an old one stops, but see `worker`.
  strategy: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  env: {}
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # One without a labelSelector gets the Deployment's.
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}
    - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
  priorityClassName: ""
  runtimeClassName: ""

# For every model's render service.
render:
  flags:
    shutdown-timeout: 30
  replicas: 1
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    cpuUtilization: 70
    behavior: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  startupSeconds: 600
  preStopSeconds: 10 # longer than the workers', so that a version which is removed takes no request it cannot render
  # Gateways find Pods through DNS, so a rollout waits out its cache before it stops the next old one.
  minReadySeconds: 30
  disruptionBudget:
    enabled: true
    maxUnavailable: 1

# For every model's workers.
worker:
  # cpu: the CPU image, with a thread for each core in resources.requests.
  # gpu: the CUDA image, with a gpuResource for each of the Pod's ranks, and a toleration for its taint.
  profile: cpu
  gpuResource: nvidia.com/gpu
  # The flag tensor-parallel-size is 1 unless it is set, whatever the host. On a CPU, its ranks are spread over NUMA nodes.
  # With the flag nnodes above 1, a worker is that many Pods of a LeaderWorkerSet. Resources are of each Pod.
  flags:
    shutdown-timeout: 120 # streams that outlast it resume on another worker
  replicas: 1
  # A KEDA ScaledObject, which needs monitoring.prometheusUrl. It keeps as many workers as either target asks for.
  autoscaling:
    enabled: false
    minReplicas: 1 # at least 1, since a model with no worker refuses requests
    maxReplicas: 4
    queuedPerWorker: 4 # sequences that wait, in gateways and workers together
    runningPerWorker: 32 # sequences in the batch, which keep the workers that emptied the queue
    behavior:
      scaleUp:
        stabilizationWindowSeconds: 30
      scaleDown: # slowly, since a worker takes minutes to come back
        stabilizationWindowSeconds: 600
        policies: [{type: Pods, value: 1, periodSeconds: 120}]
  # On a CPU, allow for the weights, up to 4 GB of cache, and 1 GB more. GPUs do not go here.
  resources:
    requests: {cpu: 2, memory: 6Gi}
  # The volume for weights and compiled kernels. By default an emptyDir, so each new Pod downloads and compiles.
  cache:
    # A claim that exists already...
    claimName: ""
    # ...or one that the chart makes for each model, and deletes with it.
    persistent: false
    size: 100Gi
    storageClassName: ""
    accessMode: ReadWriteMany # ReadWriteOnce allows one worker only
  # A volume that keeps blocks of the KV cache across restarts, for all of a model's workers of both roles. It sets the
  # flags kv-cache-dir and kv-cache-dir-size. By default there is none.
  kvCacheDir:
    # A claim that exists already, for one model alone...
    claimName: ""
    # ...or one that the chart makes for each model, and deletes with it.
    persistent: false
    size: "" # of the claim, in either case, such as 200Gi
    # Of the size, for blocks. Each worker may overshoot by a sixteenth, so N workers fit in 1600 / (16 + N).
    fillPercent: 65
    storageClassName: ""
    accessMode: ReadWriteMany # ReadWriteOnce allows one worker only
  # Of /dev/shm, through which tensor-parallel ranks talk. What is used counts as the Pod's memory.
  shmSize: 2Gi
  startupSeconds: 1800 # downloading, loading and compiling
  preStopSeconds: 5
  minReadySeconds: 30
  # By default an old worker stops first if it holds a GPU or a ReadWriteOnce cache, so a rollout needs none to spare.
  # With a GPU to spare: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  strategy: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1

# For every model's prefill workers, which read long prompts. With them, the model's other workers have the role decode.
# They start from all that those have, `models.KEY.worker` included. This takes any key of `worker` but kvCacheDir.
prefill:
  enabled: false
  autoscaling:
    # In place of queuedPerWorker and runningPerWorker: uncached tokens of the prompts that wait or are being read.
    tokensPerWorker: 16384

# Redis makes limits exact across gateways. It holds stored responses, files and batches, and gateways serve all
# else while it is down.
redis:
  # An external Redis, in place of the bundled one: redis://, rediss:// or redis+sentinel://, with no password.
  url: ""
  # With this off and no URL, each gateway applies the limits alone.
  bundled: true
  image: docker.io/library/redis:8.2-alpine
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 3Gi} # the gateway's max-stored-bytes, and room to rewrite its file
  volume:
    # A claim that exists already...
    claimName: ""
    # ...or one that the chart makes, and deletes with the release. With neither, what is stored ends with the Pod.
    persistent: true
    size: 8Gi
    storageClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# The prefixes that the Ingress and the HTTPRoute pass on: every route but /metrics and /load.
# / is no prefix: it matches only the playground's page.
publicPaths:
  [/v1, /v2, /inference, /pooling, /classify, /score, /rerank, /tokenize, /detokenize, /tokenizer_info,
   /health, /live, /ping, /version, /openapi.json, /docs, /, /playground]

ingress:
  enabled: false
  className: ""
  host: ""
  # A kubernetes.io/tls Secret for the host.
  tlsSecretName: ""
  # These let long streams and large images through ingress-nginx. Other controllers need their own.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 128m

# For the Gateway API.
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  # For a whole reply, streamed or not. 0s is no limit.
  timeout: 0s
  annotations: {}

# Only gateways may call render, only they and a model's workers may call its workers, and only those two may call Redis.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the gateway; when empty, anyone. Remember the ingress controller.
  clients: []
  # Peers that may scrape metrics; when empty, any Pod that may call the port. Name them if `clients` leaves them out.
  scrapers: []
  # Ports to allow beside each of the release's own, such as 15008 for Istio's ambient mode.
  extraPorts: []
  # Further rules for what may reach every Pod, such as a mesh's health probes.
  ingress: []
  # Allow only DNS, the release's own Pods, and the rules in `egress`, such as for Hugging Face and an external Redis.
  restrictEgress: false
  egress: []

monitoring:
  # These two need the Prometheus Operator. The first opens the gateways' metrics-port, which shows tenants with no key.
  serviceMonitors:
    enabled: false
    interval: 15s
    labels: {} # those that your Prometheus selects by
  alerts:
    enabled: false
    firstTokenSeconds: 10 # warn when the 95th percentile stays above this
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
  # Where KEDA sends its queries, such as http://prometheus-operated.monitoring:9090.
  prometheusUrl: ""
  # For a Prometheus that wants a login: KEDA's authenticationRef, and more of its trigger's metadata, such as authModes.
  prometheusAuthenticationRef: {}
  prometheusMetadata: {}
  # The label matchers that pick this release's gateways in a query. By default, those of the ServiceMonitor's series.
  selector: ""

serviceAccount:
  # One that exists already, in place of the chart's. No Pod mounts its token.
  name: ""
  annotations: {}

# For every Pod. These meet Pod Security `restricted`. Where the platform picks the ids, set the three to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# On every object and Pod.
commonLabels: {}
# What the objects' names start with. By default the release's name, with "-tercet" unless it has that in it.
fullnameOverride: ""
