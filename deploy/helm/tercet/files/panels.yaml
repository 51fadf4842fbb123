# The dashboard, row by row. Queries are keyed by their legends. templates/dashboard.yaml fills in GATEWAYS (the
# release's label matchers), MODELS (those and the chosen models) and RATE.

- row: Traffic
  panels:
    - title: Responses
      description: Of all models. 429 is a tenant's limit, 503 a full queue or a model that is down, and 499 a client that left.
      unit: reqps
      queries:
        "{{status}}": sum by (status) (rate(tercet:http_responses_total{GATEWAYS}[RATE]))
    - title: Tokens a second
      unit: short
      queries:
        "{{model_name}} prompt": sum by (model_name) (rate(vllm:prompt_tokens_total{MODELS}[RATE]))
        "{{model_name}} output": sum by (model_name) (rate(vllm:generation_tokens_total{MODELS}[RATE]))
    - title: Sequences ended, by reason
      unit: ops
      queries:
        "{{finished_reason}}": sum by (finished_reason) (rate(vllm:request_success_total{MODELS}[RATE]))

- row: Latency
  panels:
    - title: First token
      unit: s
      queries:
        "{{model_name}} p50": histogram_quantile(0.5, sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket{MODELS}[RATE])))
        "{{model_name}} p95": histogram_quantile(0.95, sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket{MODELS}[RATE])))
    - title: Between tokens
      unit: s
      queries:
        "{{model_name}} p50": histogram_quantile(0.5, sum by (model_name, le) (rate(vllm:inter_token_latency_seconds_bucket{MODELS}[RATE])))
        "{{model_name}} p95": histogram_quantile(0.95, sum by (model_name, le) (rate(vllm:inter_token_latency_seconds_bucket{MODELS}[RATE])))
    - title: Whole request
      unit: s
      queries:
        "{{model_name}} p95": histogram_quantile(0.95, sum by (model_name, le) (rate(vllm:e2e_request_latency_seconds_bucket{MODELS}[RATE])))
        "{{model_name}} p95 in the queue": histogram_quantile(0.95, sum by (model_name, le) (rate(vllm:request_queue_time_seconds_bucket{MODELS}[RATE])))

- row: Capacity
  panels:
    - title: Sequences
      description: What the workers' autoscaler goes by. Queued ones wait in a gateway or in a worker.
      unit: short
      queries:
        "{{model_name}} running": sum by (model_name) (vllm:num_requests_running{MODELS})
        "{{model_name}} queued": sum by (model_name) (vllm:num_requests_waiting{MODELS}) + sum by (model_name) (tercet:backlog_sequences{MODELS})
    - title: Prefill workers
      description: What they have yet to read. Their autoscaler goes by the tokens. These sequences count twice under Sequences.
      unit: short
      queries:
        "{{model_name}} tokens": sum by (model_name) (tercet:prefill_tokens{MODELS})
        "{{model_name}} sequences": sum by (model_name) (tercet:prefill_sequences{MODELS})
    - title: Cache
      description: How full the fullest worker's cache is, and the share of prompt tokens that were found in a cache.
      unit: percentunit
      queries:
        "{{model_name}} in use": max by (model_name) (vllm:kv_cache_usage_perc{MODELS})
        "{{model_name}} hits": sum by (model_name) (rate(vllm:prefix_cache_hits_total{MODELS}[RATE])) / sum by (model_name) (rate(vllm:prefix_cache_queries_total{MODELS}[RATE]))
    - title: Fleet
      description: Workers and render services as the gateway that reaches the fewest sees them.
      unit: short
      queries:
        "{{model_name}} workers": min by (model_name) (tercet:workers{MODELS})
        "{{model_name}} render": min by (model_name) (tercet:renders{MODELS})
        gateways: sum(up{GATEWAYS})
        gateways with Redis: sum(tercet:redis_up{GATEWAYS})

- row: Trouble and tenants
  panels:
    - title: Failovers and preemptions
      unit: ops
      queries:
        "{{model_name}} failovers": sum by (model_name) (rate(tercet:failovers_total{MODELS}[RATE]))
        "{{model_name}} preemptions": sum by (model_name) (rate(vllm:num_preemptions_total{MODELS}[RATE]))
    - title: Refusals
      unit: reqps
      queries:
        "{{model_name}} {{reason}}": sum by (model_name, reason) (rate(vllm:admission_rejections_total{MODELS}[RATE]))
        "tenant {{tenant}} {{reason}}": topk(10, sum by (tenant, reason) (rate(tercet:tenant_rejections_total{GATEWAYS}[RATE])))
    - title: Tokens a second, by tenant
      description: The ten largest, over all models.
      unit: short
      queries:
        "{{tenant}}": topk(10, sum by (tenant) (rate(tercet:tenant_tokens_total{GATEWAYS}[RATE])))
