# tallyhook and its Postgres. Set POSTGRES_PASSWORD (letters and digits), STRIPE_WEBHOOK_SECRET and
# ADMIN_TOKEN, then run: docker compose -f config/compose.yml up
name: tallyhook

services:
  tallyhook:
    build: ..
    environment:
      DATABASE_URL: postgres://postgres:${POSTGRES_PASSWORD:?}@postgres/postgres
      STRIPE_WEBHOOK_SECRET: ${STRIPE_WEBHOOK_SECRET:?}
      STRIPE_API_KEY: ${STRIPE_API_KEY:-}
      TALLYHOOK_ADMIN__TOKEN: ${ADMIN_TOKEN:?}
    ports: ["8080:8080", "127.0.0.1:9090:9090"]
    depends_on:
      postgres: {condition: service_healthy}
    restart: unless-stopped
    # The drain, and the deadline for the work in hand.
    stop_grace_period: 30s

  postgres:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  data:
