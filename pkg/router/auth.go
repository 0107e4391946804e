package router

import (
	"context"
	"errors"
	"fmt"
	"slices"

	authentication "k8s.io/api/authentication/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	authenticationclient "k8s.io/client-go/kubernetes/typed/authentication/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
)

// Audience is what a node's token must be issued for, so that it is good for nothing else.
const Audience = driver.Name

const nodeNameClaim = "authentication.kubernetes.io/node-name"

// Authenticator fails unless the token proves that its bearer is the driver on that node.
type Authenticator func(ctx context.Context, node, token string) error

// ReviewTokens accepts tokens of one service account that are bound to a pod on the node.
func ReviewTokens(reviews authenticationclient.TokenReviewInterface, namespace, serviceAccount string) Authenticator {
	username := "system:serviceaccount:" + namespace + ":" + serviceAccount
	return func(ctx context.Context, node, token string) error {
		if token == "" {
			return errors.New("there is no token")
		}
		request := &authentication.TokenReview{Spec: authentication.TokenReviewSpec{Token: token, Audiences: []string{Audience}}}
		review, err := reviews.Create(ctx, request, meta.CreateOptions{})
		if err != nil {
			return fmt.Errorf("cannot review the token: %w", err)
		}
		switch result := review.Status; {
		case !result.Authenticated || !slices.Contains(result.Audiences, Audience):
			return fmt.Errorf("the token is not valid for the audience %s", Audience)
		case result.User.Username != username:
			return fmt.Errorf("the token is not of the service account %s", username)
		case !slices.Equal(result.User.Extra[nodeNameClaim], []string{node}):
			return fmt.Errorf("the token is not bound to a pod on node %.253q (that takes Kubernetes 1.30 or later)", node)
		}
		return nil
	}
}
