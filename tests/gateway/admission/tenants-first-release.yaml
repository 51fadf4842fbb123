# Every form that the first release took. It must go on opening whole, so add to the tests rather than edit this.
---
tenants:
  search:
    keys: [sk-4f1c9a7e02b84d55, "Zm9vYmFyYmF6+/9x=="]  # the second is the new one
    max_concurrent_requests: 32
    requests_per_minute: &usual 600
    tokens_per_minute: 200_000
    highest_priority: -10
    weight: 3
    cache_group: shop
  batch.eu@example:
    keys:
      - sha256:b17fc4f5e9a4bbdb3a1d7f0d7f7c0e2b5c1e8a9d3f6b4c2a1908e7d6c5b4a392
      - 'p@ss#w0rd!$x'
      - 00123456789
    requests_per_minute: *usual
    tokens_per_minute: ~
    highest_priority: null
    weight: 0.5
    cache_group: null
    admin: no
  2024: {keys: [3f2b8c1e-7d4a-4e9b-a6c5-0f1e2d3c4b5a, 9c1185a5c5e9fc54612808977ee8f548b2258d31], admin: True}
  équipe:
    keys: []
