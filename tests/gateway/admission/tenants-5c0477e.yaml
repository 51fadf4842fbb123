tenants:
  search:
    keys: [sk-search-one, sk-search-two]
    max_concurrent_requests: 32
    requests_per_minute: 600
    tokens_per_minute: 200000
    highest_priority: -10
    weight: 3
    cache_group: shop
  batch:
    keys:
      - sha256:38fcc73a9dc613f145bed24eb4123f92105c78567a6e563d43dbcb1f29927864
    highest_priority: 5
    cache_group: shop
  ops:
    keys: [sk-ops]
    admin: true
