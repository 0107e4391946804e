// Package claims is the controller's side of health and auto-grow. It tells each node
// which volumes to watch, writes the nodes' reports as events, and raises claims.
//
// Every replica runs it. Sizes are absolute, patches have a precondition and
// events have fixed names, so two replicas do nothing twice.
package claims

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	storageclient "k8s.io/client-go/kubernetes/typed/storage/v1"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/metrics"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

const workers = 8

// Keeper looks after the claims of the driver's volumes.
type Keeper struct {
	client    coreclient.CoreV1Interface
	informers []cache.SharedIndexInformer
	claims    corelisters.PersistentVolumeClaimLister
	volumes   corelisters.PersistentVolumeLister
	classes   storagelisters.StorageClassLister
	nodes     storagelisters.CSINodeLister
	queue     workqueue.TypedRateLimitingInterface[cache.ObjectName]
	orders    orderBook
	// ready is closed when the orders cover every claim.
	ready chan struct{}

	mu   sync.Mutex
	kept map[cache.ObjectName]*kept
	// unwellNodes holds, as keys, the hash of each node whose last report of itself had findings.
	unwellNodes map[string]bool
}

// kept is what is remembered of one claim. All of it can be lost: the nodes report again.
type kept struct {
	id volume.ID
	// health and need are the node's latest reports. Keeper.mu guards them.
	health *router.Health
	need   *router.Need

	// The rest belongs to the worker that has the claim.
	said    map[string]string
	blocked string
	nudging nudging
	// Until holdUntil, the claim is raised to no more than ceiling.
	holdUntil time.Time
	ceiling   ceiling
}

// New returns a keeper that has not started.
func New(client coreclient.CoreV1Interface, storageClient storageclient.StorageV1Interface) (*Keeper, error) {
	claims := informerOf(&core.PersistentVolumeClaim{}, client.PersistentVolumeClaims(""))
	volumes := informerOf(&core.PersistentVolume{}, client.PersistentVolumes())
	classes := informerOf(&storage.StorageClass{}, storageClient.StorageClasses())
	nodes := informerOf(&storage.CSINode{}, storageClient.CSINodes())
	k := &Keeper{
		client: client, informers: []cache.SharedIndexInformer{claims, volumes, classes, nodes},
		claims:  corelisters.NewPersistentVolumeClaimLister(claims.GetIndexer()),
		volumes: corelisters.NewPersistentVolumeLister(volumes.GetIndexer()),
		classes: storagelisters.NewStorageClassLister(classes.GetIndexer()),
		nodes:   storagelisters.NewCSINodeLister(nodes.GetIndexer()),
		queue:   workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](20*time.Millisecond, 10*time.Second)),
		ready:   make(chan struct{}), kept: map[cache.ObjectName]*kept{}, unwellNodes: map[string]bool{},
	}
	handler := cache.ResourceEventHandlerFuncs{AddFunc: k.notice, UpdateFunc: func(_, object any) { k.notice(object) }, DeleteFunc: k.notice}
	for _, informer := range k.informers {
		if _, err := informer.AddEventHandler(handler); err != nil {
			return nil, err
		}
	}
	return k, errors.Join(volumes.SetTransform(trim), claims.SetTransform(trim))
}

// trim keeps the caches small in a cluster with many volumes.
func trim(object any) (any, error) {
	switch object := object.(type) {
	case *core.PersistentVolume:
		object.ManagedFields, object.Annotations, object.Spec.NodeAffinity = nil, nil, nil
	case *core.PersistentVolumeClaim:
		// Only the managers of the spec say who owns a claim.
		object.ManagedFields = slices.DeleteFunc(object.ManagedFields, func(entry meta.ManagedFieldsEntry) bool { return entry.Subresource != "" })
	}
	return object, nil
}

func (k *Keeper) notice(object any) {
	switch object := object.(type) {
	case cache.DeletedFinalStateUnknown:
		k.notice(object.Obj)
	case *core.PersistentVolumeClaim:
		k.queue.Add(cache.MetaObjectToName(object))
	case *core.PersistentVolume:
		if claim := object.Spec.ClaimRef; claim != nil {
			k.queue.Add(cache.NewObjectName(claim.Namespace, claim.Name))
		}
	case *storage.StorageClass:
		claims, _ := k.claims.List(labels.Everything())
		for _, claim := range claims {
			if autogrow.ClassName(claim) == object.Name {
				k.notice(claim)
			}
		}
	}
}

// Run works until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	// Only a controller has this metric, so an alert can tell that none runs.
	metrics.AutoGrowths.WithLabelValues()
	var working sync.WaitGroup
	for _, informer := range k.informers {
		working.Go(func() { informer.RunWithContext(ctx) })
	}
	for _, informer := range k.informers {
		cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)
	}
	// A node takes its first orders as complete, so they must be.
	claims, _ := k.claims.List(labels.Everything())
	for _, claim := range claims {
		k.order(cache.MetaObjectToName(claim))
	}
	close(k.ready)
	for range workers {
		working.Go(func() { k.work(ctx) })
	}
	<-ctx.Done()
	k.queue.ShutDown()
	working.Wait()
}

func (k *Keeper) work(ctx context.Context) {
	for {
		name, shutDown := k.queue.Get()
		if shutDown {
			return
		}
		if err := k.sync(ctx, name); err == nil {
			k.queue.Forget(name)
		} else if k.queue.AddRateLimited(name); !apierrors.IsConflict(err) && ctx.Err() == nil {
			slog.WarnContext(ctx, "cannot look after a claim", "claim", name.String(), "error", err)
		}
		k.queue.Done(name)
	}
}

// subject is a claim of ours, for the length of one sync.
type subject struct {
	*kept
	keeper   *Keeper
	claim    *core.PersistentVolumeClaim
	settings autogrow.Settings
	// objection is why a claim that has settings does not grow.
	objection *event
}

// order brings the node's order for a claim up to date. It returns nil if the claim is not ours.
func (k *Keeper) order(name cache.ObjectName) *subject {
	var (
		id   volume.ID
		ours bool
	)
	claim, err := k.claims.PersistentVolumeClaims(name.Namespace).Get(name.Name)
	if err == nil && claim.Status.Phase == core.ClaimBound {
		pv, _ := k.volumes.Get(claim.Spec.VolumeName)
		id, ours = autogrow.VolumeID(pv)
	}
	s := &subject{keeper: k, claim: claim, kept: k.keep(name, id, ours)}
	if !ours {
		return nil
	}
	class, _ := k.classes.Get(autogrow.ClassName(claim))
	if s.settings, err = autogrow.SettingsOf(claim, class); err != nil {
		s.objection = warning(reasonInvalid, "%v. The claim does not grow by itself until that is corrected.", err)
	} else if owner := s.settings.HeldBy(claim); owner != nil {
		s.objection = warning(reasonOwned, "%s applies this claim's size and %s, so the claim does not grow by itself: raise %s. To override that, see %s in docs/autogrow.md.",
			owner.Name, owner.Harm, owner.Raise, autogrow.ManagedAnnotation)
	}
	order := router.Order{ID: id.String(), Claim: name.String()}
	if s.grows() {
		order.Grow = s.settings.Thresholds
	}
	k.orders.set(id, order)
	return s
}

func (s *subject) grows() bool { return s.objection == nil && s.settings.Limit > 0 }

// keep returns the memory of a claim, dropping that of an earlier volume of the same claim.
func (k *Keeper) keep(name cache.ObjectName, id volume.ID, ours bool) *kept {
	k.mu.Lock()
	defer k.mu.Unlock()
	memory := k.kept[name]
	if memory != nil && memory.id != id {
		k.orders.withdraw(memory.id, name.String())
		memory.setBlocked(name, "")
		delete(k.kept, name)
		memory = nil
	}
	if memory == nil && ours {
		memory = &kept{id: id}
		k.kept[name] = memory
	}
	return memory
}

func (k *Keeper) sync(ctx context.Context, name cache.ObjectName) error {
	s := k.order(name)
	if s == nil {
		return nil
	}
	k.mu.Lock()
	health, need := s.health, s.need
	k.mu.Unlock()
	if err := s.reportHealth(ctx, health); err != nil {
		return fmt.Errorf("report its health: %w", err)
	}
	if err := s.nudge(ctx); err != nil {
		return err
	}
	if !s.grows() {
		s.setBlocked(name, "")
		return s.say(ctx, s.objection)
	}
	return s.grow(ctx, need)
}
