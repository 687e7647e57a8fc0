#!/bin/sh
# Makes sure that the servers and tools for the tests are there, and installs what is missing.
#
#   scripts/setup.sh [rabbitmq | rabbitmq-VERSION | redis | postgres | mariadb | node | golangci-lint]...
#
# Without arguments it sets up all that the tests need. "rabbitmq" accepts any installed version. "rabbitmq-3.10.8"
# puts exactly that one in .tools/rabbitmq-3.10.8, for PUBSUB_RABBITMQ_HOME to point at.
set -eu

rabbitmq_version=4.2.5
lint_version=2.12.2

root=$(cd "$(dirname "$0")/.." && pwd -P)
tools=$root/.tools
PATH=$PATH:/usr/local/sbin:/usr/sbin

say() { echo "setup: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }
is_root() { [ "$(id -u)" = 0 ]; }

any_executable() {
	for file; do
		[ -x "$file" ] && return 0
	done
	return 1
}

conda=
for candidate in micromamba mamba conda; do
	if have $candidate; then
		conda=$candidate
		break
	fi
done

# from_conda FOLDER PACKAGE
from_conda() {
	say "installing $2 from conda-forge into .tools/$1"
	mkdir -p "$tools"
	rm -rf "${tools:?}/$1"
	# Half an installation would pass for a whole one next time.
	partial=$tools/$1
	trap 'rm -rf "$partial"' EXIT
	trap 'exit 130' INT TERM HUP
	$conda create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "$2" >&2
	trap - EXIT INT TERM HUP
}

as_root() {
	if is_root; then
		"$@"
	elif have sudo; then
		sudo "$@"
	else
		die "run this as root, then try again: $*"
	fi
}

# from_system APT-PACKAGE DNF-PACKAGE BREW-FORMULA
from_system() {
	if have apt-get; then
		say "installing $1 with apt-get, which may also start it as a system service (the tests do not use that)"
		[ -n "${apt_updated:-}" ] || as_root apt-get update -qq >&2
		apt_updated=yes
		as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$1" >&2
	elif have dnf; then
		say "installing $2 with dnf"
		as_root dnf install --assumeyes "$2" >&2
	elif have brew; then
		say "installing $3 with Homebrew"
		brew install "$3" >&2
	else
		die "found none of apt-get, dnf and brew: install $1 yourself, then try again"
	fi
}

setup_rabbitmq_version() {
	[ -x "$tools/rabbitmq-$1/lib/rabbitmq/sbin/rabbitmq-server" ] && return
	[ -n "$conda" ] || die "choosing RabbitMQ $1 needs micromamba, mamba or conda; or point PUBSUB_RABBITMQ_HOME at your own copy"
	from_conda "rabbitmq-$1" "rabbitmq-server=$1"
}

setup_rabbitmq() {
	if [ -n "${PUBSUB_RABBITMQ_HOME:-}" ] || have rabbitmq-server || any_executable "$tools/rabbitmq/bin/rabbitmq-server" \
		/opt/homebrew/opt/rabbitmq/sbin/rabbitmq-server /usr/local/opt/rabbitmq/sbin/rabbitmq-server; then
		return
	elif [ -n "$conda" ]; then
		setup_rabbitmq_version $rabbitmq_version
		ln -sfn rabbitmq-$rabbitmq_version "$tools/rabbitmq"
	else
		from_system rabbitmq-server rabbitmq-server rabbitmq
	fi
}

setup_redis() {
	if [ -n "${PUBSUB_REDIS_HOME:-}" ] || have redis-server || have valkey-server || [ -x "$tools/redis/bin/redis-server" ]; then
		return
	elif [ -n "$conda" ]; then
		from_conda redis redis-server
	else
		from_system redis-server redis redis
	fi
}

# PostgreSQL refuses to run as root, so root's tests run it as nobody, who must be able to reach it.
open_to_all() {
	[ -n "$(find "$1" -prune -perm -001)" ] && { [ "$1" = / ] || open_to_all "$(dirname "$1")"; }
}

setup_postgres() {
	if [ -n "${PUBSUB_POSTGRES_HOME:-}" ] || have initdb || any_executable "$tools/postgres/bin/initdb" /usr/lib/postgresql/*/bin/initdb \
		/usr/pgsql-*/bin/initdb /opt/homebrew/opt/postgresql*/bin/initdb /usr/local/opt/postgresql*/bin/initdb; then
		return
	elif [ -n "$conda" ] && { ! is_root || open_to_all "$root"; }; then
		from_conda postgres postgresql
	else
		from_system postgresql postgresql-server postgresql@17
	fi
}

setup_mariadb() {
	[ -n "${PUBSUB_MARIADB_HOME:-}" ] || have mariadb-install-db || from_system mariadb-server mariadb-server mariadb
}

# Node runs amqplib, the other client in the interoperability test.
setup_node() {
	PATH=$tools/node/bin:$PATH
	if ! have npm && [ -n "$conda" ]; then
		from_conda node nodejs
	elif ! have npm; then
		from_system npm npm node
	fi
	[ -f "$root/test/interop/node_modules/amqplib/package.json" ] && return
	say "installing amqplib with npm into test/interop/node_modules"
	(cd "$root/test/interop" && npm ci --silent --no-audit --no-fund --ignore-scripts >&2)
}

setup_lint() {
	if [ -x "$tools/golangci-lint/bin/golangci-lint" ] || golangci-lint version 2>/dev/null | grep -q 'version v*2\.'; then
		return
	elif [ -n "$conda" ]; then
		from_conda golangci-lint golangci-lint=$lint_version
	else
		say "building golangci-lint $lint_version into .tools/golangci-lint"
		GOBIN=$tools/golangci-lint/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$lint_version
	fi
}

[ $# -gt 0 ] || set -- rabbitmq redis postgres mariadb node
for what; do
	case $what in
	rabbitmq) setup_rabbitmq ;;
	rabbitmq-*[!0-9.]* | rabbitmq-) die "'$what' names no version, as rabbitmq-3.10.8 does" ;;
	rabbitmq-*) setup_rabbitmq_version "${what#rabbitmq-}" ;;
	redis) setup_redis ;;
	postgres) setup_postgres ;;
	mariadb) setup_mariadb ;;
	node) setup_node ;;
	golangci-lint) setup_lint ;;
	*) die "'$what' is none of rabbitmq, rabbitmq-VERSION, redis, postgres, mariadb, node and golangci-lint" ;;
	esac
done
