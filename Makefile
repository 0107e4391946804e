PREFIX ?= /usr/local
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
MODULE := github.com/headroom-csi/headroom
BUILD := CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X $(MODULE)/pkg/driver.release=$(VERSION)'
# Tests on devices are never cached: their result depends on the machine.
LAB_TEST := CGO_ENABLED=0 go test -count=1 -exec '"$(CURDIR)/hack/as-root"'
GOLANGCI_LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

.PHONY: build install demo test lint bench clean

build:
	$(BUILD) -o bin/headroom ./cmd/driver

install: build
	install -D -t '$(DESTDIR)$(PREFIX)/bin' bin/headroom

demo:
	@hack/need host
	@go mod download
	@CGO_ENABLED=0 go build -o bin/demo ./tests/demo
	@hack/as-root bin/demo --can-run-here || hack/need guest
	@hack/as-root bin/demo

test:
	@hack/need host test guest
	go mod download
	CGO_ENABLED=1 go test -race ./cmd/... ./pkg/...
	$(LAB_TEST) -timeout 30m ./tests/...

lint:
	@hack/need lint
	go vet ./...
	$(GOLANGCI_LINT) run
	shellcheck .ci/run hack/* tests/lab/init.sh

bench:
	@hack/need host test guest
	$(LAB_TEST) -timeout 2h -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x ./tests/bench

clean:
	rm -rf bin
