#!/bin/sh
# Runs one module's tests: scripts/test.sh MODULE. TESTFLAGS adds flags for go test, and with BROKER_ONLY set, only the
# packages that use a broker run.
set -eu
cd "$1"

packages=./...
if [ -n "${BROKER_ONLY-}" ]; then
	uses=$(go list -f '{{.ImportPath}} {{.Imports}} {{.TestImports}} {{.XTestImports}}' ./...)
	packages=$(echo "$uses" | awk '/\/pubsubtest/ {printf "%s ", $1}')
	[ -n "$packages" ] || exit 0
fi

# By default every program with the race detector sleeps for a second before it exits.
export GORACE="atexit_sleep_ms=0 ${GORACE-}"
# GOMAXPROCS=8 brings out races that two threads never show. It would also run eight packages at once, hence -p.
eval "GOMAXPROCS=8 go test -race -vet=off -count=1 -p 1 -timeout 10m ${TESTFLAGS-} $packages" || { echo "tests failed in $1" >&2; exit 1; }
