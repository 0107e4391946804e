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
func fillDraft(p *pool.Pool, draft backend.Draft, j *job, send func(Receiver) error) error {
	file, err := os.OpenFile(draft.Path(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	sink, err := blocks.NewSink(file, draft.Zeroed())
	if err != nil {
		return err
	}
	to := draftWriter{pool: p, job: j, write: sink.Take}
	if draft.Sparse() {
		to.write = blocks.Sparse(sink.Take)
	}
	return sys.Step("copy", func() error { return send(to) })
}

// draftWriter is a Receiver that keeps a job's progress, and stops before it would fill the pool's disk.
type draftWriter struct {
	pool  *pool.Pool
	job   *job
	write func(blocks.Piece) error
}

func (w draftWriter) checkRoom(bytes int64) error {
	if w.pool.Spec.Overcommit <= 1 || bytes == 0 {
		return nil
	}
	space, err := w.pool.Space()
	if err != nil {
		return err
	}
	return space.CheckCopyRoom(bytes)
}

func (w draftWriter) Expect(estimate blocks.Estimate) error {
	w.job.total.Store(estimate.Read)
	return w.checkRoom(estimate.Written)
}

func (w draftWriter) Take(piece blocks.Piece) error {
	if err := w.checkRoom(int64(len(piece.Bytes))); err != nil {
		return err
	}
	if !piece.Hole {
		defer w.job.done.Add(piece.Length)
	}
	return w.write(piece)
}

// filledDraft returns a new draft that holds what send gives.
func filledDraft(ctx context.Context, p *pool.Pool, plan backend.Volume, purpose pool.Purpose, j *job, send func(Receiver) error) (backend.Draft, error) {
	draft, err := allocate(ctx, p, plan, purpose)
	if err != nil {
		return nil, err
	}
	if err := fillDraft(p, draft, j, send); err != nil {
		return nil, errors.Join(err, draft.Abandon(ctx))
	}
	return draft, nil
}
