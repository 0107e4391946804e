package volume

import (
	"context"
	"errors"
	"os"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/sys"
)

func allocate(ctx context.Context, p *pool.Pool, plan backend.Volume, purpose pool.Purpose) (draft backend.Draft, err error) {
	err = p.Take(ctx, plan.Size, purpose, func() (err error) {
		draft, err = p.Allocate(ctx, plan)
		return err
	})
	return draft, err
}

// fillDraft writes to a draft what send gives, and counts it as the job's progress.
func fillDraft(draft backend.Draft, j *job, send func(Receiver) error) error {
	file, err := os.OpenFile(draft.Path(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	sink, err := blocks.NewSink(file, draft.Zeroed())
	if err != nil {
		return err
	}
	return sys.Step("copy", func() error { return send(counted{sink, j}) })
}

// filledDraft returns a new draft that holds what send gives.
func filledDraft(ctx context.Context, p *pool.Pool, plan backend.Volume, purpose pool.Purpose, j *job, send func(Receiver) error) (backend.Draft, error) {
	draft, err := allocate(ctx, p, plan, purpose)
	if err != nil {
		return nil, err
	}
	if err := fillDraft(draft, j, send); err != nil {
		return nil, errors.Join(err, draft.Abandon(ctx))
	}
	return draft, nil
}
