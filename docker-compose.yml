# See docs/docker.md. The secrets come from .env, and have no defaults.
name: probetrack

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-server: &server
  <<: *service
  build:
    context: .
    target: server
  init: true
  cap_drop: [ALL]
  stop_grace_period: 30s
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }

x-environment: &environment
  PROBETRACK_DATABASE_URL: postgresql://probetrack:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/probetrack
  PROBETRACK_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379
  PROBETRACK_SECRET_KEY: "${PROBETRACK_SECRET_KEY:-}"

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 3m

services:
  postgres:
    <<: *service
    image: postgres:18
    command:
      - postgres
      - --shared_buffers=512MB
      - --max_wal_size=2GB
      - --work_mem=32MB
      - --random_page_cost=1.1
      - --jit=off
      # Failed statements would otherwise be logged with their devices.
      - --log_min_error_statement=panic
      - --log_error_verbosity=terse
    environment:
      POSTGRES_USER: probetrack
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    shm_size: 512mb
    stop_grace_period: 1m
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      <<: *health
      # Over TCP, on which the image's first-start helper does not listen.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=probetrack]

  redis:
    <<: *service
    image: valkey/valkey:9
    # When full it must refuse writes, and never drop a stream.
    command: >-
      valkey-server --requirepass ${REDIS_PASSWORD:?set it in .env} --appendonly yes --save ""
      --maxmemory ${REDIS_MEMORY:-1gb} --maxmemory-policy noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    ports: ["${REDIS_BIND:-127.0.0.1}:${REDIS_PORT:-6380}:6379"]
    volumes: [redis:/data]
    healthcheck:
      <<: *health
      test: [CMD, valkey-cli, -e, ping]

  api:
    <<: *server
    command: serve --no-worker --host 0.0.0.0 --port 8000
    environment:
      <<: *environment
      PROBETRACK_ADMIN_TOKEN: ${PROBETRACK_ADMIN_TOKEN:?set it in .env}
      PROBETRACK_PUBLIC_URL: ${PROBETRACK_PUBLIC_URL:-https://127.0.0.1:${PROBETRACK_PORT:-8000}}
      PROBETRACK_SNIFFER_REDIS_URL: ${PROBETRACK_SNIFFER_REDIS_URL:-none}
      PROBETRACK_TLS_CERT: "${PROBETRACK_TLS_CERT:-}"
      PROBETRACK_NO_TLS: "${PROBETRACK_NO_TLS:-}"
    ports: ["${PROBETRACK_BIND:-127.0.0.1}:${PROBETRACK_PORT:-8000}:8000"]
    volumes: [data:/data, cache:/cache]
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - |
          import os, httpx
          no_tls = os.environ["PROBETRACK_NO_TLS"].lower() in ("1", "true", "t", "yes", "y", "on")
          scheme = "http" if no_tls else "https"
          url = f"{scheme}://127.0.0.1:8000/healthz"
          httpx.get(url, verify=False, trust_env=False).raise_for_status()

  worker:
    <<: *server
    command: worker
    environment: *environment
    volumes: [data:/data, cache:/cache] # /data holds the generated secret-key.
    healthcheck:
      <<: *health
      # It is well while it renews its leases.
      test:
        - CMD
        - python
        - -c
        - |
          import os, socket, psycopg
          with psycopg.connect(os.environ["PROBETRACK_DATABASE_URL"]) as database:
              alive = "SELECT 1 FROM workers WHERE expires > now() AND split_part(name, '@', 2) = %s"
              assert database.execute(alive, [socket.gethostname()]).fetchone()

  sniffer:
    <<: *service
    profiles: [sniffer]
    build:
      context: .
      target: sniffer
    command: run ${SNIFFER_OPTIONS:-}
    network_mode: host # The radios are the host's.
    cap_drop: [ALL]
    cap_add: [NET_RAW, NET_ADMIN, SETUID, SETGID]
    ulimits:
      core: 0 # A core dump would hold addresses and keys.
    volumes: [sniffer:/data]

volumes:
  postgres:
  redis:
  data:
  cache:
  sniffer:
