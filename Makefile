PROFILE = release
TAG = dev

TARGET_DIR = $(or $(CARGO_TARGET_DIR),target)
BIN_DIR = $(TARGET_DIR)/$(patsubst dev,debug,$(PROFILE))
DEMO = LAB_DIR=/var/tmp/keymount-demo
PREVIOUS_CHECKOUT = $(abspath target/previous)
# Cargo builds as the user; only the finished binary runs in the lab, as root.
IN_LAB = --config 'target."cfg(unix)".runner = "scripts/lab-runner"'

.NOTPARALLEL:
.PHONY: help demo demo-shell demo-down test test-unit test-cluster test-upgrade soak bench fuzz lint generate image push preflight cc

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s%s\n", $$1, $$2 }' Makefile

demo demo-shell: PROFILE = dev
demo: preflight image ## Deploy a pod from git and show it reading its secret, on a temporary cluster
	$(DEMO) scripts/fresh-lab
	@$(DEMO) tests/lab/lab run scripts/demo "$(BIN_DIR)/keymount"

demo-shell: ## Open a shell in the demo's cluster
	@$(DEMO) PATH="$$(realpath -m "$(BIN_DIR)"):$$PATH" tests/lab/lab run bash --norc

demo-down: ## Remove the demo's cluster
	$(DEMO) tests/lab/lab down

test: preflight test-unit test-cluster ## Run all tests

test-unit: cc ## Run the tests that need no cluster and no root
	cargo test --locked

test-cluster: preflight ## Run the cluster tests [FILTER=name] [KEEP=1]
	@$(MAKE) --no-print-directory image PROFILE=dev
	cargo test --locked $(IN_LAB) --test cluster -- --test-threads 8 $(FILTER)

test-upgrade: PROFILE = dev
test-upgrade: preflight image ## Upgrade from an earlier commit and roll back: FROM=commit [KEEP=1]
	$(if $(FROM),,$(error Set the commit to upgrade from: make test-upgrade FROM=commit))
	rm -rf "$(PREVIOUS_CHECKOUT)" && mkdir "$(PREVIOUS_CHECKOUT)"
	git archive "$(FROM)" | tar -x -C "$(PREVIOUS_CHECKOUT)"
	env -u CARGO_TARGET_DIR $(MAKE) -C "$(PREVIOUS_CHECKOUT)" image PROFILE=$(PROFILE)
	KEYMOUNT_PREVIOUS_CHECKOUT="$(PREVIOUS_CHECKOUT)" cargo test --locked $(IN_LAB) --test upgrade

soak: preflight image ## Check the invariants under random faults [SEED=n] [MINUTES=20] [FAULTS=a,b] [SELF_TEST=1] [KEEP=1]
	cargo test --locked $(IN_LAB) --test soak -- $(SEED:%=--seed %) $(MINUTES:%=--minutes %) \
		$(FAULTS:%=--faults %) $(if $(filter 1,$(SELF_TEST)),--self-test)

bench: preflight image ## Measure everything on a temporary cluster [FILTER=burst] [KEEP=1]
	env -u LAB_DIR cargo bench --locked -p keymount-benches --no-fail-fast --bench '*' -- $(FILTER)

fuzz: cc ## Fuzz the parsers [FILTER=objects] [SECONDS=120]
	scripts/fuzz $(or $(SECONDS),120) $(FILTER)

lint: cc ## Run rustfmt, clippy and shellcheck
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test cluster --test soak --test upgrade -- -D warnings
	shellcheck --external-sources .ci/run scripts/* tests/lab/lab tests/lab/*.sh

generate: cc ## Regenerate the chart's CRDs and deploy/keymount.yaml
	@mkdir -p target
	cargo run --locked --bin keymount -- crds >target/generated.yaml
	mv target/generated.yaml charts/keymount/crds/keymount.yaml
	cargo run --locked --bin keymount -- crds --upstream >target/generated.yaml
	mv target/generated.yaml charts/keymount/files/crds.yaml
	scripts/manifests >target/generated.yaml
	mv target/generated.yaml deploy/keymount.yaml

image: cc ## Write both images to target/image [PROFILE=dev]
	RUSTC_WORKSPACE_WRAPPER="$(CURDIR)/scripts/link-static" cargo build --locked --profile $(PROFILE) --bins
	scripts/image "$(BIN_DIR)"

push: ## Build and push both images: REGISTRY=host:port/prefix [TAG=dev] [PLAIN_HTTP=1]
	$(if $(REGISTRY),,$(error Set the registry: make push REGISTRY=host:port/prefix))
	@$(MAKE) --no-print-directory image
	scripts/push $(if $(filter 1,$(PLAIN_HTTP)),--plain-http) "$(REGISTRY)" "$(TAG)"

preflight:
	@scripts/preflight

cc:
	@scripts/ensure-cc
