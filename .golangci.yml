version: "2"
run:
  build-tags: [faults]
linters:
  default: standard
  enable:
    - bodyclose
    - containedctx
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - gocyclo
    - intrange
    - misspell
    - nilerr
    - noctx
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    gocyclo:
      min-complexity: 20
    errcheck:
      exclude-functions:
        # Where a close can lose data, the code syncs or checks it itself.
        - (*os.File).Close
        - (*os.Root).Close
        - golang.org/x/sys/unix.Close
        - (*github.com/headroom-csi/headroom/pkg/sys.Lock).Close
    depguard:
      rules:
        below-the-driver:
          files: ["**/pkg/{volume,pool,backend,fs,sys,size,errs}/**"]
          deny:
            - {pkg: google.golang.org/grpc, desc: nothing below pkg/driver knows gRPC}
            - {pkg: github.com/container-storage-interface, desc: nothing below pkg/driver knows CSI}
            - {pkg: k8s.io/api/, desc: nothing below pkg/driver knows Kubernetes objects}
            - {pkg: k8s.io/client-go, desc: nothing below pkg/driver knows Kubernetes objects}
        pure-decisions:
          files: ["**/pkg/repair/**"]
          deny:
            - {pkg: k8s.io/client-go, desc: pkg/repair decides from a State and has no client}
        one-command-runner:
          files: ["**/pkg/**", "**/cmd/**", "!**/pkg/sys/command.go"]
          deny:
            - {pkg: os/exec, desc: use sys.Command}
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/headroom-csi/headroom]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
