# For Compose. Paths are the container's; docs/configuration.md has every key.
listen: 0.0.0.0:9184
page_url: http://localhost:9184  # where alerts link to
resources: {threads: 4, memory: 12GB}
watch:
  - dir: /runs
