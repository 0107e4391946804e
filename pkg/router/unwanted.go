package router

import (
	"context"
	"strings"

	"google.golang.org/grpc/metadata"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// markIfUnwanted tells the node to end a copy whose claim has gone. The provisioner would go on asking for it until it is finished.
func markIfUnwanted(ctx context.Context, claims coreclient.PersistentVolumeClaimsGetter, request volume.Request) (_ context.Context, unwanted bool) {
	namespace, name, named := strings.Cut(request.Claim, "/")
	if claims == nil || request.Source == nil || !named {
		return ctx, false
	}
	claim, err := claims.PersistentVolumeClaims(namespace).Get(ctx, name, meta.GetOptions{})
	// The volume's name ends with the UID of its claim.
	replaced := err == nil && !strings.HasSuffix(request.Name, string(claim.UID))
	if apierrors.IsNotFound(err) || replaced {
		return metadata.AppendToOutgoingContext(ctx, driver.UnwantedKey, "true"), true
	}
	return ctx, false
}
