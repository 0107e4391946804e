package driver

import (
	"iter"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

type pageRequest interface {
	GetStartingToken() string
	GetMaxEntries() int32
}

// page takes one page from entries, which begin at the request's token, and returns the next one's token.
// A token is the id to start at, so it stays good while entries come and go.
func page[Entry any](req pageRequest, entries iter.Seq2[Entry, error], parse func(string) (volume.ID, error), idOf func(Entry) string) (taken []Entry, next string, _ error) {
	token, most := req.GetStartingToken(), int(req.GetMaxEntries())
	if most < 0 {
		return nil, "", errs.Invalid.Errorf("max_entries cannot be negative")
	}
	if _, err := parse(token); err != nil && token != "" {
		return nil, "", errs.Busy.Errorf("starting_token is not one of ours: list from the start")
	}
	for entry, err := range entries {
		if err != nil {
			return nil, "", err
		}
		if most > 0 && len(taken) == most {
			return taken, idOf(entry), nil
		}
		taken = append(taken, entry)
	}
	return taken, "", nil
}
