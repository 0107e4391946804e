ARG GO_IMAGE=golang:1.26
ARG TOOLS_IMAGE=debian:bookworm-slim

# The compiler runs natively and cross-compiles, so only the tools stage is emulated for another platform.
FROM --platform=$BUILDPLATFORM ${GO_IMAGE} AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY pkg pkg
ARG TARGETARCH
ARG VERSION
RUN CGO_ENABLED=0 GOARCH=${TARGETARCH} go build -trimpath -o /headroom \
    -ldflags "-s -w -X github.com/headroom-csi/headroom/pkg/driver.release=${VERSION}" ./cmd/driver

FROM ${TOOLS_IMAGE} AS tools
RUN apt-get update -qq && \
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends e2fsprogs xfsprogs lvm2 thin-provisioning-tools >/dev/null
COPY deploy/image/ /image/
RUN /image/collect /root-fs mkfs.ext4 e2fsck mkfs.xfs xfs_repair lvm thin_check thin_dump && \
    install -D -m 644 /image/lvm.conf /root-fs/etc/lvm/lvm.conf

FROM scratch
COPY --from=tools /root-fs/ /
COPY --from=build /headroom /usr/bin/headroom
ENV PATH=/usr/sbin:/usr/bin
USER 65532:65532
ENTRYPOINT ["headroom"]
