# docker compose -f compose/compose.yaml up --build [--scale decode=3]
name: kvferry

x-service: &service
  build: ..
  init: true
  restart: unless-stopped
  # Longer than --drain-seconds, so that a drain is not cut short.
  stop_grace_period: 30s
  environment:
    KVFERRY_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    # Containers share the host's cores, and a worker would otherwise take them all.
    KVFERRY_THREADS: ${THREADS:-1}
    HF_TOKEN:
    OTEL_EXPORTER_OTLP_ENDPOINT:
  volumes:
    - cache:/cache

services:
  coordinator:
    <<: *service
    command: [coordinator, --worker, "prefill:50051", --worker, "decode:50051"]
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    depends_on:
      prefill: {condition: service_healthy}
      decode: {condition: service_healthy}

  prefill:
    <<: *service
    command: [prefill]

  decode:
    <<: *service
    command: [decode]

volumes:
  cache:
