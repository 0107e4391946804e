package volume

import (
	"context"

	"golang.org/x/sync/semaphore"
)

// copiesAtOnce bounds the memory and the I/O of each kind of copy.
const copiesAtOnce = 4

// slots has a limit for each kind, so that restores hold up no snapshot, and two nodes never wait for each other.
type slots struct{ volumes, snapshots, sends *semaphore.Weighted }

func newSlots() slots {
	return slots{semaphore.NewWeighted(copiesAtOnce), semaphore.NewWeighted(copiesAtOnce), semaphore.NewWeighted(copiesAtOnce)}
}

// inSlot waits for a turn, and then runs work.
func inSlot(ctx context.Context, limit *semaphore.Weighted, work func() error) error {
	if err := limit.Acquire(ctx, 1); err != nil {
		return err
	}
	defer limit.Release(1)
	return work()
}
