PREFIX ?= /usr/local
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
IMAGE ?= headroom
TAG ?= latest
CONTAINER_TOOL ?= docker

MODULE := github.com/headroom-csi/headroom
BUILD := CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X $(MODULE)/pkg/driver.release=$(VERSION)'
# Tests on devices are never cached: their result depends on the machine.
LAB_TEST := CGO_ENABLED=0 go test -count=1 -trimpath -timeout 3h -exec '"$(CURDIR)/hack/as-root"'
BENCHMARK = $(LAB_TEST) -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x
GOLANGCI_LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
HELM = $(or $(shell command -v helm),go run ./tests/cluster/cmd helm)

.PHONY: build install image dist manifests demo test crash lint bench bench-node bench-scale bench-cluster cluster cluster-down e2e-smoke e2e e2e-versions conformance clean lab-tools cluster-tools

build:
	$(BUILD) -o bin/headroom ./cmd/driver
	$(BUILD) -o bin/kubectl-headroom ./cmd/kubectl-headroom

install: build
	install -D -t '$(DESTDIR)$(PREFIX)/bin' bin/headroom bin/kubectl-headroom
	ln -sf kubectl-headroom '$(DESTDIR)$(PREFIX)/bin/kubectl_complete-headroom'

image:
	$(CONTAINER_TOOL) build $(if $(PLATFORM),--platform $(PLATFORM)) --build-arg VERSION=$(VERSION) --tag '$(IMAGE):$(TAG)' .

dist:
	rm -rf dist
	$(HELM) package --destination dist deploy/kubernetes/chart
	set -e; for arch in amd64 arm64; do \
		GOARCH=$$arch $(BUILD) -o dist/linux-$$arch/headroom ./cmd/driver; \
		GOARCH=$$arch $(BUILD) -o dist/linux-$$arch/ ./cmd/kubectl-headroom; \
		cp LICENSE dist/linux-$$arch; \
		tar -C dist/linux-$$arch -czf dist/headroom-$(VERSION)-linux-$$arch.tar.gz .; \
		rm -r dist/linux-$$arch; \
	done
	cd dist && sha256sum *gz >SHA256SUMS

manifests:
	go test -count=1 ./tests/chart -run TestManifestsMatchTheChart -update

demo:
	@hack/need host
	@CGO_ENABLED=0 go build -trimpath -o bin/demo ./tests/demo
	@hack/as-root bin/demo --can-run-here || hack/need guest
	@hack/as-root bin/demo

lab-tools:
	@hack/need host test guest
	@go mod download

test: lab-tools
	CGO_ENABLED=1 go test -race -trimpath $$(go list ./pkg/... | grep -v /loopfile)
	$(LAB_TEST) -short ./tests/standalone ./tests/crash ./tests/sanity ./tests/contract ./pkg/backend/loopfile
	$(subst CGO_ENABLED=0,CGO_ENABLED=1,$(LAB_TEST)) -race -short ./tests/transfer

crash: lab-tools
	$(LAB_TEST) -v ./tests/crash ./tests/standalone ./tests/sanity ./tests/transfer

lint:
	@hack/need lint
	go vet ./...
	$(GOLANGCI_LINT) run
	shellcheck .ci/run hack/* deploy/image/collect tests/lab/init.sh

bench: bench-node $(if $(BENCH),,bench-scale bench-cluster)

bench-node: lab-tools
	@hack/need bench
	$(BENCHMARK) ./tests/bench/socket

cluster-tools: lab-tools
	@hack/need cluster

cluster: cluster-tools
	@hack/as-root go run ./tests/cluster/cmd up

cluster-down:
	@hack/as-root go run ./tests/cluster/cmd down

e2e-smoke: cluster-tools
	go test -count=1 ./tests/chart
	$(LAB_TEST) -v -run '^TestSmoke$$' ./tests/e2e

e2e: cluster-tools
	go test -count=1 ./tests/chart
	$(LAB_TEST) -v ./tests/e2e

# Each pair is a kernel and a release of Kubernetes, and gets a cluster of its own.
e2e-versions: cluster-tools
	set -e; for pair in $(or $(VERSIONS),5.10/1.30 6.1/1.30 6.12/1.34); do \
		HEADROOM_CLUSTER_DIR= HEADROOM_LAB_KERNEL=$${pair%/*} HEADROOM_LAB_KUBERNETES=$${pair#*/} $(LAB_TEST) -v -run '^TestEveryClass$$' ./tests/e2e; \
	done

conformance: cluster-tools
	$(LAB_TEST) -v ./tests/conformance $(if $(FOCUS),-focus '$(FOCUS)')

bench-scale: cluster-tools
	$(BENCHMARK) ./tests/bench/scale

bench-cluster: cluster-tools
	$(BENCHMARK) ./tests/bench/kubernetes $(if $(CLASSES),-classes '$(CLASSES)') $(if $(CHART),-chart '$(CHART)')

clean:
	rm -rf bin dist
