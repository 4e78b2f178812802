# RUNS=/path/to/runs docker compose -f deploy/compose.yaml up --detach --build
name: screener

services:
  screener:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
      args: [TORCH_INDEX_URL]
    image: screener:cpu
    user: ${RUN_AS:-10001:10001}
    init: true
    restart: unless-stopped
    stop_grace_period: 15s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    cpus: 4
    mem_limit: 16g
    # The credentials of a bucket or a tracker go in this file.
    env_file: [{path: .env, required: false}]
    # Passed on from the shell, or from deploy/.env.
    environment:
      - HF_TOKEN
      - HF_ENDPOINT
      - SLACK_WEBHOOK_URL
      - SLACK_BOT_TOKEN
      - SLACK_CHANNEL
      - SCREENER_WEBHOOK_URL
      - SCREENER_HUB_WEBHOOK_SECRET
    ports: ["127.0.0.1:9184:9184"]
    volumes:
      # The folder is mounted, since a mount of the file would miss an editor that replaces it.
      - .:/etc/screener:ro
      - type: bind
        source: ${RUNS:?Set RUNS to the folder that training writes to}
        target: /runs
        read_only: true
      - store:/var/lib/screener
      - cache:/var/cache/screener
      - /tmp
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9184/healthz")
      interval: 1m
      timeout: 10s
      start_period: 1m
    logging:
      driver: local

volumes:
  store:
  cache:
