#!/bin/sh
# Makes the published nested modules require the root module at the current commit. Their users do not see the replace
# directive, so run this, and commit the result, whenever one starts to use something new in the root.
set -eu
cd "$(dirname "$0")/.."

stamp=$(TZ=UTC git show --no-patch --date=format-local:%Y%m%d%H%M%S --format=%cd HEAD)
version=v0.0.0-$stamp-$(git rev-parse HEAD | cut -c1-12)
for nested in otelpubsub dedupe/redisstore; do
	go -C $nested mod edit -require="github.com/pubsub/pubsub@$version"
done
echo "pinned to $version; now run go mod tidy in examples, test and bench"
