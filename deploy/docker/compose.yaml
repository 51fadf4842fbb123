# Tercet on one host's CPUs; compose.gpu.yaml moves the worker to a GPU. See docs/containers.md.
#   printf 'TERCET_API_KEY=%s\nTERCET_GRPC_TOKEN=%s\n' $(openssl rand -hex 24) $(openssl rand -hex 24) >deploy/docker/.env
#   docker compose -f deploy/docker/compose.yaml up --build --wait
# One gateway keeps its own accounts in memory, so there is no Redis.
name: tercet

x-build: &build
  context: ../..
  dockerfile: deploy/docker/Dockerfile

x-service: &service
  restart: unless-stopped
  stop_grace_period: 40s  # longer than --shutdown-timeout
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, os, sys
        port = os.environ.get("TERCET_HTTP_PORT") or os.environ["TERCET_PORT"]
        connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=4)
        connection.request("GET", "/health")
        sys.exit(connection.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 30m  # the first start downloads the model

x-model-service: &model-service
  <<: *service
  environment:
    TERCET_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    TERCET_PORT: "50051"
    TERCET_HTTP_PORT: "8000"
    TERCET_GRPC_TOKEN: &token ${TERCET_GRPC_TOKEN:?set it in deploy/docker/.env to the output of openssl rand -hex 24}
    HF_TOKEN:
  volumes: ["cache:/cache"]

services:
  gateway:
    <<: *service
    image: ${REGISTRY:-localhost}/tercet-gateway:${TAG:-0.1.0}
    build: {<<: *build, args: {IMAGE: gateway}}
    command: [gateway, --render, "render:50051", --workers, "worker:50051"]
    environment:
      TERCET_PORT: "8000"
      # The gateway refuses an empty key. Compose 2 would fail on a nested `:?` even with the outer variable set.
      TERCET_API_KEY: ${TERCET_API_KEY:-${VLLM_API_KEY:-}}
      TERCET_GRPC_TOKEN: *token
    # Docker's published ports pass the host's firewall, so this one is on loopback until BIND says otherwise.
    ports: ["${BIND:-127.0.0.1}:${PORT:-8000}:8000"]
    depends_on: [render, worker]  # so it stops first, and its requests finish

  render:
    <<: *model-service
    image: ${REGISTRY:-localhost}/tercet-render:${TAG:-0.1.0}
    build: {<<: *build, args: {IMAGE: render}}
    command: [render]

  worker:
    <<: *model-service
    image: ${REGISTRY:-localhost}/tercet-worker-cpu:${TAG:-0.1.0}
    build: {<<: *build, args: {IMAGE: worker-cpu}}
    command: [worker]

volumes:
  cache:
