package claims

import (
	"context"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

type source[List runtime.Object] interface {
	List(context.Context, meta.ListOptions) (List, error)
	Watch(context.Context, meta.ListOptions) (watch.Interface, error)
}

// listThenWatch asks for no streamed list, which an etcd without progress reports cannot serve.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }

// informerOf does without client-go's factory, which would link every API group's client into each node's process.
func informerOf[List runtime.Object](example runtime.Object, from source[List]) cache.SharedIndexInformer {
	return cache.NewSharedIndexInformer(listThenWatch{&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options meta.ListOptions) (runtime.Object, error) {
			return from.List(ctx, options)
		},
		WatchFuncWithContext: from.Watch,
	}}, example, 0, cache.Indexers{})
}
