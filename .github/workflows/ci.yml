name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the installation check fetches the commit that the nested modules require
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache-dependency-path: "**/go.sum"
      # Puts micromamba on PATH, with which the set-up installs both RabbitMQ versions.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
