# Servers for trying the library. Their passwords are public, so every port is on loopback only.
#
#   docker compose up -d --wait rabbitmq
#   PUBSUB_TEST_URI=amqp://guest:guest@127.0.0.1:5672/ make demo
services:
  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq # the node keeps its data under its host's name
    ports:
      - "127.0.0.1:5672:5672"
      - "127.0.0.1:15672:15672" # the management page; log in as guest, guest
    healthcheck:
      # Not as root, who could create the Erlang cookie first and leave the node unable to read it.
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_port_connectivity]
      interval: 5s
      retries: 24

  redis:
    image: redis:8
    ports:
      - "127.0.0.1:6379:6379"
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
      retries: 24

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: pubsub
      POSTGRES_PASSWORD: pubsub
      POSTGRES_DB: pubsub
    ports:
      - "127.0.0.1:5432:5432"
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, pubsub]
      interval: 5s
      retries: 24

  mariadb:
    image: mariadb:11
    environment:
      MARIADB_USER: pubsub
      MARIADB_PASSWORD: pubsub
      MARIADB_DATABASE: pubsub
      MARIADB_RANDOM_ROOT_PASSWORD: "yes"
    ports:
      - "127.0.0.1:3306:3306"
    healthcheck:
      test: [CMD, healthcheck.sh, --connect, --innodb_initialized]
      interval: 5s
      retries: 24
