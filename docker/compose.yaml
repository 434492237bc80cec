# The service, Redis and workers on one machine. docs/deployment.md describes it.
name: kernelmill

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging:
    driver: local # It rotates, which the default does not, and each request logs a line.

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile

x-environment: &environment
  KERNELMILL_REDIS: redis://:${REDIS_PASSWORD:?run docker/new-secrets.sh first}@redis:6379/0
  KERNELMILL_API_KEYS: "" # Only the service is given them.

x-kernelmill: &kernelmill
  <<: *locked-down
  build: *build
  init: true
  tmpfs: [/tmp]
  env_file: [{ path: ../.env, required: false }] # For any other KERNELMILL_ setting.
  environment: *environment
  depends_on:
    redis: { condition: service_healthy }
  stop_grace_period: 70s # Longer than a job may run.

x-health: &health
  interval: 15s
  timeout: 10s
  retries: 3
  start_period: 60s

services:
  redis:
    <<: *locked-down
    image: redis:7-alpine
    user: redis
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?run docker/new-secrets.sh first}
      - --maxmemory
      - ${REDIS_MAXMEMORY:-4gb}
      - --maxmemory-policy
      - noeviction
      - --save
      - ""
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run docker/new-secrets.sh first}
    healthcheck:
      <<: *health
      interval: 2s
      test: [CMD, redis-cli, -e, ping]

  api:
    <<: *kernelmill
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *environment
      KERNELMILL_API_KEYS: ${KERNELMILL_API_KEYS:?run docker/new-secrets.sh first}
    ports: ["${PUBLISH_ON:-127.0.0.1:8000}:8000"]
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as http; api = http.HTTPConnection("127.0.0.1", 8000);
          api.request("GET", "/readyz"); raise SystemExit(api.getresponse().status != 200)

  cpu-worker:
    <<: *kernelmill
    command: [worker, --device, cpu]
    healthcheck:
      <<: *health
      test: [CMD, kernelmill, worker, --device, cpu, --check]

  gpu-worker:
    <<: *kernelmill
    profiles: [gpu]
    build:
      <<: *build
      args: { EXTRAS: "[gpu]" }
    command: [worker, --device, gpu]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu, compute, utility] }]
    healthcheck:
      <<: *health
      test: [CMD, kernelmill, worker, --device, gpu, --check]

  warm:
    <<: *kernelmill
    restart: on-failure:3
    command:
      - warm
      - --target=${WARM_TARGETS:-sm_80,sm_90}
      - --dtype=float16,bfloat16,float32
      - --op=AddV2,Sub,Mul,Div,Maximum,Minimum,Neg,Abs,Sqrt,Rsqrt,Exp,Log,Tanh,Sigmoid,Relu,Cast
