# Two replicas, a GPU each, behind HAProxy:  docker compose -f deploy/compose.yaml up --build
x-replica: &replica
  build: ..
  command: ["--openai-port", "8080"]
  environment:
    # A bare key would remove the image's default when the variable is not set.
    - DLLM_MODEL=${DLLM_MODEL:-JetLM/SDAR-8B-Chat}
    - DLLM_WORKER
    - DLLM_SHUTDOWN_DELAY=3 # longer than the balancer takes to notice
    - DLLM_API_KEY
    - HF_TOKEN
  volumes:
    - cache:/cache
  shm_size: 1gb
  init: true
  restart: unless-stopped
  stop_grace_period: 45s # shutdown_delay, shutdown_grace, and time to exit

services:
  replica-1:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]
  replica-2:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]
  balancer:
    image: haproxy:3.2
    environment:
      HTTP_BIND: 0.0.0.0:8000
      GRPC_BIND: 0.0.0.0:8001
      OPENAI_BIND: 0.0.0.0:8080
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8080:8080
    restart: unless-stopped

volumes:
  cache:
