package pool

import "sync"

// ledger holds the space that is granted to calls that are taking it from a backend right now.
type ledger struct {
	mu       sync.Mutex
	reserved int64
}

var (
	ledgersMu sync.Mutex
	ledgers   = map[string]*ledger{}
)

// ledgerOf returns the one ledger of a filesystem, so that two pools on it cannot promise the same space.
func ledgerOf(filesystem string) *ledger {
	ledgersMu.Lock()
	defer ledgersMu.Unlock()
	if ledgers[filesystem] == nil {
		ledgers[filesystem] = new(ledger)
	}
	return ledgers[filesystem]
}
