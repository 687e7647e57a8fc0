#!/bin/sh
# Shows that a stranger can install what is committed, with no replace directive, go.work or git tag: first from this
# repository as a git URL, then from the module zips that this produced. It needs a broker in PUBSUB_URI, which
# `make check-install` provides.
set -eu

module=github.com/pubsub/pubsub
root=$(cd "$(dirname "$0")/.." && pwd -P)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM HUP

say() { echo "check-install: $*"; }
die() { say "$@" >&2; exit 1; }

git init --quiet --bare --initial-branch=main "$work/origin.git"
git -C "$root" push --quiet --no-verify "$work/origin.git" HEAD:refs/heads/main

export GOWORK=off GONOSUMDB=$module CGO_ENABLED=0 GOFLAGS="-trimpath -modcacherw"

# install_and_run NAME
install_and_run() {
	export GOMODCACHE="$work/$1-cache" GOBIN="$work/$1-bin"
	cp -R "$root/test/install/testdata" "$work/$1"
	cd "$work/$1"
	go mod init stranger 2>/dev/null

	# Alone, a nested module gets the root at the commit that its go.mod names.
	quietly go get $module/otelpubsub@latest $module/dedupe/redisstore@latest
	go build $module/otelpubsub $module/dedupe/redisstore || die "a nested module needs a newer root: run scripts/pin-root.sh"

	quietly go get $module@latest
	quietly go install $module/cmd/pubsubctl@latest
	! grep -q replace go.mod || die "go.mod has a replace directive"
	[ "$(go run ./full "$1")" = "handled hello" ] || die "the program did not publish and consume"
	"$GOBIN/pubsubctl" status "$1" >/dev/null

	compiled=$(go list -deps -f '{{with .Module}}{{.Path}}{{end}}' ./core | LC_ALL=C sort -u | xargs)
	expected="github.com/cenkalti/backoff/v4 github.com/rabbitmq/amqp091-go github.com/samber/lo github.com/samber/mo"
	[ "$compiled" = "$expected $module golang.org/x/text stranger" ] || die "a user of the root package compiles in: $compiled"
	say "installed from $1, published and consumed"
}

quietly() { "$@" 2>"$work/log" || { cat "$work/log" >&2; die "failed: $*"; }; }

(
	export GONOPROXY=$module GIT_CONFIG_COUNT=1
	export GIT_CONFIG_KEY_0="url.file://$work/origin.git.insteadOf" GIT_CONFIG_VALUE_0=https://$module
	install_and_run git
)

# A module cache's download folder has the layout of a proxy, but for the answer to "latest".
zips=$work/git-cache/cache/download
for name in $module $module/otelpubsub $module/dedupe/redisstore; do
	cp "$(find "$zips/$name/@v" -name '*.info' | LC_ALL=C sort | tail -n 1)" "$zips/$name/@latest"
done
export GOPROXY="file://$zips" GONOPROXY=none GOSUMDB=off # the first round verified these very files
install_and_run zips

for system in linux darwin windows; do
	GOOS=$system go build $module $module/dedupe $module/outbox $module/deadletter $module/pubsubtest \
		$module/otelpubsub $module/dedupe/redisstore $module/cmd/pubsubctl
	say "builds for $system without cgo"
done
