# Every module, the root first. Folders that start with a dot, such as .tools, hold none of ours.
MODULES := . $(sort $(patsubst %/go.mod,%,$(shell find * -mindepth 1 -name go.mod -not -path '*/testdata/*')))
OLD_RABBITMQ := 3.10.8

# Two modules at a time. The one in test/ takes about as long as all the others, so it starts first.
export TESTFLAGS
TEST_MODULES = printf '%s\n' test $(filter-out test,$(MODULES)) | xargs -n 1 -P 2 scripts/test.sh

# each runs a command in every module, and fails at the end if it failed in any.
each = @failed=; for m in $(MODULES); do echo "== $$m"; (cd $$m && $(1)) || failed="$$failed $$m"; done; \
	[ -z "$$failed" ] || { echo "$@ failed in:$$failed" >&2; exit 1; }

.PHONY: help setup test test-3.10 lint vet demo example check-install fuzz chaos bounds recovery bench bench-wide
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9.-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: ## Install the servers that are missing; ONLY="rabbitmq redis" picks some
	@scripts/setup.sh $(ONLY)

test: ## Set up, then run every module's tests; TESTFLAGS adds flags for go test
	@scripts/setup.sh
	@$(TEST_MODULES)

test-3.10: export PUBSUB_RABBITMQ_HOME = $(CURDIR)/.tools/rabbitmq-$(OLD_RABBITMQ)
test-3.10: export PUBSUB_TEST_URI =
test-3.10: export BROKER_ONLY = 1
test-3.10: ## Run the broker tests on RabbitMQ 3.10
	@scripts/setup.sh rabbitmq-$(OLD_RABBITMQ) redis postgres mariadb node
	@$(TEST_MODULES)

lint: export PATH := $(CURDIR)/.tools/golangci-lint/bin:$(PATH)
lint: ## Run golangci-lint on every module
	@scripts/setup.sh golangci-lint
	$(call each,golangci-lint run --config "$(CURDIR)/.golangci.yml" ./...)

vet: ## Build and vet every module
	$(call each,go build -o /dev/null ./... && go vet ./...)

# Built and then run, because go run would not pass a termination signal on.
demo: ## Watch messages survive a broker crash; PUBSUB_TEST_URI names a broker of your own
	@[ -n "$$PUBSUB_TEST_URI" ] || scripts/setup.sh rabbitmq
	@cd examples && go build -o ../.tools/demo ./demo
	@exec .tools/demo

example: ## Run examples/NAME, on a throwaway broker unless PUBSUB_URI names one; NAME=retry-lazy
	@[ -f "examples/$(NAME)/main.go" ] || { echo "NAME must be one of:" $(notdir $(patsubst %/main.go,%,$(wildcard examples/*/main.go))) >&2; exit 2; }
	@[ -n "$$PUBSUB_URI$$PUBSUB_TEST_URI" ] || scripts/setup.sh rabbitmq
	@$(if $(filter outbox,$(NAME)),[ -n "$$DATABASE_URL" ] || scripts/setup.sh postgres)
	@cd examples && go build -o ../.tools/withservers ./internal/withservers && go build -o ../.tools/example ./$(NAME)
	@exec .tools/withservers $(if $(filter outbox,$(NAME)),-postgres) .tools/example

check-install: ## Install the last commit into a new module, as a user would, and run it
	@scripts/setup.sh rabbitmq
	@cd examples && go build -o ../.tools/withservers ./internal/withservers
	@exec .tools/withservers scripts/check-install.sh

FUZZTIME ?= 10s

fuzz: ## Run each fuzz test for FUZZTIME=10s
	@for file in $$(git grep -l '^func Fuzz' -- '*_test.go'); do for name in $$(sed -n 's/^func \(Fuzz[A-Za-z]*\).*/\1/p' $$file); do \
		(cd $$(dirname $$file) && go test -short -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) .) || exit 1; done; done

SEED ?= 1
DURATION ?= 1m

chaos: ## Check a ledger through random faults; SEED=1 DURATION=1m, and CHAOSFLAGS adds flags such as -faults 200
	@scripts/setup.sh rabbitmq
	@cd test && go build -o ../.tools/chaos ./chaos
	@exec .tools/chaos -seed $(SEED) -duration $(DURATION) $(CHAOSFLAGS)

bounds: ## Measure memory and cost at a usual size and at ten times it
	@scripts/setup.sh rabbitmq
	@cd test && go test -run '^$$' -bench . -benchtime 1x -timeout 30m ./bounds

recovery: ## Measure the time from a cut to the next delivery
	@scripts/setup.sh rabbitmq
	@cd test && go test -run '^$$' -bench . -benchtime 21x -timeout 30m ./recovery

bench: ## Time the library beside its peers; BENCHFLAGS adds flags
	@scripts/setup.sh rabbitmq
	@cd bench && go run . $(BENCHFLAGS)

bench-wide: ## Time every feature beside hand-written amqp091-go
	@scripts/setup.sh
	@cd bench && go run . -run '^wide/' -rounds 3 $(BENCHFLAGS)
