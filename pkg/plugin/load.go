package plugin

import (
	"context"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/repair"
)

// loading is a state that is being read.
type loading struct {
	*session
	repair.State
}

func unread(part repair.Part, err error) repair.Unread {
	return repair.Unread{Part: part, Why: err.Error(), Forbidden: apierrors.IsForbidden(err)}
}

// got notes a part that could not be read.
func (l *loading) got(part repair.Part, err error) bool {
	if err != nil {
		l.Unread = append(l.Unread, unread(part, err))
	}
	return err == nil
}

func (s *session) startLoading(ctx context.Context, namespace string) (*loading, error) {
	claims, err := s.client.CoreV1().PersistentVolumeClaims(namespace).List(ctx, meta.ListOptions{})
	if err != nil {
		return nil, err
	}
	return &loading{s, repair.State{Now: time.Now(), DriverNamespace: s.driverNamespace, Claims: claims.Items}}, nil
}

// finish reads the PersistentVolumes after the claims, and the disks last. So whatever an object names had been made by then.
func (l *loading) finish(ctx context.Context) *repair.Cluster {
	if list, err := l.client.CoreV1().PersistentVolumes().List(ctx, meta.ListOptions{}); l.got(repair.PVs, err) {
		l.PVs = list.Items
	}
	if list, err := l.client.StorageV1().StorageClasses().List(ctx, meta.ListOptions{}); l.got(repair.Classes, err) {
		l.Classes = list.Items
	}
	if list, err := l.client.CoreV1().Nodes().List(ctx, meta.ListOptions{}); l.got(repair.Nodes, err) {
		l.Nodes = list.Items
	}
	if list, err := l.client.StorageV1().CSINodes().List(ctx, meta.ListOptions{}); l.got(repair.CSINodes, err) {
		l.CSINodes = list.Items
	}
	var err error
	l.Replicas, err = l.askReplicas(ctx, l.State)
	l.got(repair.Disks, err)
	return repair.Index(l.State)
}

func (l *loading) readPods(ctx context.Context, namespace string, options meta.ListOptions) {
	if list, err := l.client.CoreV1().Pods(namespace).List(ctx, options); l.got(repair.Pods, err) {
		l.Pods = list.Items
	}
}

// load reads what describes the claims of the user's namespace.
func (s *session) load(ctx context.Context) (*repair.Cluster, error) {
	l, err := s.startLoading(ctx, s.namespace)
	if err != nil {
		return nil, err
	}
	return l.finish(ctx), nil
}

// loadForDoctor adds the pending pods, and the claims of every namespace if the user may read them.
func (s *session) loadForDoctor(ctx context.Context) (*repair.Cluster, error) {
	l, everywhereErr := s.startLoading(ctx, meta.NamespaceAll)
	if everywhereErr != nil {
		var err error
		if l, err = s.startLoading(ctx, s.namespace); err != nil {
			return nil, err
		}
		l.got(repair.OtherClaims, everywhereErr)
	}
	l.readPods(ctx, s.namespace, meta.ListOptions{FieldSelector: "status.phase=Pending"})
	return l.finish(ctx), nil
}

// loadAll reads everything that a repair depends on.
func (s *session) loadAll(ctx context.Context) (*repair.Cluster, error) {
	l, err := s.startLoading(ctx, meta.NamespaceAll)
	if err != nil {
		return nil, err
	}
	l.readPods(ctx, meta.NamespaceAll, meta.ListOptions{})
	l.Contents, err = s.listContents(ctx)
	if apierrors.IsNotFound(err) {
		l.NoSnapshotAPI = true
	} else {
		l.got(repair.Contents, err)
	}
	return l.finish(ctx), nil
}

// noteUnchecked gives one line to all that the user has no right to read.
func (s *session) noteUnchecked(c *repair.Cluster, more ...repair.Unread) {
	var forbidden []string
	for _, one := range slices.Concat(c.Unread, more) {
		if one.Forbidden {
			forbidden = append(forbidden, string(one.Part))
		} else {
			s.notef("Could not check %s.", one)
		}
	}
	if len(forbidden) > 0 {
		s.notef("Not checked, for lack of rights: %s.", strings.Join(forbidden, ", "))
	}
	for _, node := range c.NodesInDoubt() {
		s.notef("Could not check %s.", node)
	}
}
