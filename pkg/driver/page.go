package driver

import (
	"slices"
	"strings"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

type pageRequest interface {
	GetStartingToken() string
	GetMaxEntries() int32
}

// page cuts the requested page from entries, and returns the next one's token.
// A token is the id to start at, so it stays good while entries come and go.
func page[Entry any](req pageRequest, entries []Entry, parse func(string) (volume.ID, error), idOf func(Entry) string) ([]Entry, string, error) {
	token, most := req.GetStartingToken(), int(req.GetMaxEntries())
	if most < 0 {
		return nil, "", errs.Invalid.Errorf("max_entries cannot be negative")
	}
	if _, err := parse(token); err != nil && token != "" {
		return nil, "", errs.Busy.Errorf("starting_token is not one of ours: list from the start")
	}
	entries = slices.DeleteFunc(entries, func(entry Entry) bool { return idOf(entry) < token })
	slices.SortFunc(entries, func(a, b Entry) int { return strings.Compare(idOf(a), idOf(b)) })
	if most == 0 || len(entries) <= most {
		return entries, "", nil
	}
	return entries[:most], idOf(entries[most]), nil
}
