package autogrow

import (
	"bytes"
	"slices"
	"strings"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Owner is a tool that applies an object's size again and again, and would fight a change.
type Owner struct {
	Name string
	// Raise says where to raise the size instead.
	Raise string
	// Harm says what it does to an object that is larger than it expects.
	Harm string
	// marks are keys of labels or annotations, and managers the starts of field managers' names.
	marks, managers []string
}

const fails = "would fail at its next update"

// The more specific come first: Flux and Argo CD also install Helm charts, and Strimzi marks its claims as Helm might.
var owners = []Owner{
	{"Strimzi", "the storage size in its Kafka or KafkaNodePool", fails, []string{"strimzi.io/cluster"}, []string{"strimzi"}},
	{"Terraform or OpenTofu", "the size in its configuration", "would destroy it and make a new one", nil, []string{"hashicorp", "terraform", "opentofu"}},
	{"Argo CD", "the size in its source", fails, []string{"argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance"}, []string{"argocd"}},
	{"Flux", "the size in its source", "would fail, or with force destroy it and make a new one",
		[]string{"kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"}, []string{"kustomize-controller", "helm-controller"}},
	{"Helm", "the size in its release's values", "would fail unless its values have the exact size", []string{"meta.helm.sh/release-name"}, []string{"helm"}},
}

// OwnerOf returns the owner whose marks an object carries, or nil.
func OwnerOf(object meta.Object) *Owner {
	// These make a claim once and never apply its size again, but pass on their own owner's labels.
	if _, ok := object.GetLabels()["cnpg.io/cluster"]; ok || slices.ContainsFunc(object.GetManagedFields(), madeFromTemplate) {
		return nil
	}
	for i, owner := range owners {
		marked := slices.ContainsFunc(owner.marks, func(key string) bool { return object.GetLabels()[key]+object.GetAnnotations()[key] != "" })
		managed := slices.ContainsFunc(object.GetManagedFields(), func(entry meta.ManagedFieldsEntry) bool {
			return ownsField(entry, "spec") &&
				slices.ContainsFunc(owner.managers, func(name string) bool { return strings.HasPrefix(strings.ToLower(entry.Manager), name) })
		})
		if marked || managed {
			return &owners[i]
		}
	}
	return nil
}

// HeldBy returns the owner that keeps a claim with these settings from growing by itself, or nil.
func (s Settings) HeldBy(claim meta.Object) *Owner {
	if s.Limit == 0 || s.Managed {
		return nil
	}
	return OwnerOf(claim)
}

// madeFromTemplate looks at the access modes, which only a claim's maker sets. The controller manager touches every claim.
func madeFromTemplate(entry meta.ManagedFieldsEntry) bool {
	return entry.Manager == "kube-controller-manager" && ownsField(entry, "accessModes")
}

func ownsField(entry meta.ManagedFieldsEntry, name string) bool {
	return entry.Subresource == "" && entry.FieldsV1 != nil && bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte(`"f:`+name+`"`))
}
