# POSTGRES_PASSWORD=… docker compose --file deploy/compose.yaml up --detach
# The first secret key is then in the tidegate container, in /var/lib/tidegate/secret-key.
name: tidegate

services:
  tidegate:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --host, 0.0.0.0, --workers, "2"]
    environment:
      TIDEGATE_DATABASE_URL: postgresql://tidegate@postgres/tidegate
      PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password for PostgreSQL}
      TIDEGATE_REDIS_URL: redis://redis:6379
      TIDEGATE_LOG_FORMAT: json
      TIDEGATE_METRICS_TOKEN: ${TIDEGATE_METRICS_TOKEN:-}
    ports: ["127.0.0.1:8470:8470"]
    volumes: ["tidegate:/var/lib/tidegate"]
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_started }
    restart: unless-stopped
    stop_grace_period: 60s

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: tidegate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password for PostgreSQL}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tidegate]
      interval: 2s
      retries: 30
    restart: unless-stopped

  redis:
    image: redis:7.0
    command: [redis-server, --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    restart: unless-stopped

volumes:
  tidegate:
  postgres:
  redis:
