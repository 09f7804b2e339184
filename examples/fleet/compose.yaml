x-replica: &replica
  build:
    context: ../..
    dockerfile: examples/fleet/Dockerfile
  environment:
    ADMIN_KEY: ${ADMIN_KEY:?set ADMIN_KEY to a random secret}
    REDIS_URL: redis://cache:6379/0
    DATABASE_URL: postgresql://gateway:${DATABASE_PASSWORD:?set DATABASE_PASSWORD}@db/gateway
  depends_on:
    cache:
      condition: service_started
    db:
      condition: service_healthy

services:
  first:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]
  second:
    <<: *replica
    ports: ["127.0.0.1:8002:8000"]
  cache:
    image: redis:7
  db:
    image: postgres:17
    environment:
      POSTGRES_USER: gateway
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?set DATABASE_PASSWORD}
    volumes: ["ledger:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "gateway"]
      interval: 1s
      retries: 60

volumes:
  ledger:
