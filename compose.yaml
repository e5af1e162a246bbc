# A whole fleet on one host. docs/deployment.md says what the project's hames.toml needs, and what to change for production.
name: hames

x-hames: &hames
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 40s  # more than server.shutdown_grace
  volumes:
    - ${PROJECT:?set PROJECT to the path of a project folder}:/project:ro
  environment:
    HAMES_STORE: postgresql://hames:${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD, in letters and digits}@postgres/hames
    S3_SECRET: ${S3_SECRET:?set S3_SECRET}
  depends_on:
    postgres: {condition: service_healthy}
    temporal: {condition: service_started}
    s3: {condition: service_started}

services:
  server:
    <<: *hames
    ports: ["127.0.0.1:8700:8700"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8700/healthz')"]

  worker:
    <<: *hames
    command: [worker]
    deploy: {replicas: 2}

  postgres:
    image: pgvector/pgvector:pg17
    restart: unless-stopped
    environment:
      POSTGRES_USER: hames
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --no-locale
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, hames]
      interval: 2s
      retries: 30

  temporal:  # the development server; it holds nothing that Hames cannot tell it again
    image: temporalio/temporal
    restart: unless-stopped
    command: [server, start-dev, --headless, --ip, 0.0.0.0]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -dir=/data, -s3, -master.telemetry=false]
    environment:
      AWS_ACCESS_KEY_ID: hames
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET}
    volumes: [s3:/data]

volumes:
  postgres:
  s3:
