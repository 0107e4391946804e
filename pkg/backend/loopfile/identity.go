package loopfile

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/sys"
)

type poolRecord struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
}

// sighting is kept outside the pool. It tells a new, empty directory from the
// empty mount point of a disk that failed to mount.
type sighting struct {
	Dir        string `json:"dir"`
	ID         string `json:"id"`
	Filesystem string `json:"filesystem"`
}

// identify returns the pool's id, giving it one if the directory is new.
func (p *Pool) identify() (string, error) {
	var host unix.Statfs_t
	if err := unix.Fstatfs(int(p.dir.Fd()), &host); err != nil {
		return "", err
	}
	now := sighting{Dir: p.config.Dir, Filesystem: fmt.Sprintf("%x-%x-%d", host.Type, host.Fsid.Val, host.Blocks)}
	sightingFile := fmt.Sprintf("pool-%.8x.json", sha256.Sum256([]byte(p.config.Dir)))
	last, err := sys.ReadJSON[sighting](p.config.State, sightingFile)
	if sys.IgnoreMissing(err) != nil {
		return "", err
	}

	record, err := sys.ReadJSON[poolRecord](p.root, poolFile)
	if errors.Is(err, os.ErrNotExist) {
		if last.ID != "" && last.Filesystem != now.Filesystem {
			return "", fmt.Errorf("%s held pool %s on another filesystem and now holds none: mount its disk, or remove %s to start an empty pool here",
				p.config.Dir, last.ID, filepath.Join(p.config.State.Name(), sightingFile))
		}
		record, err = p.initialise()
	}
	switch {
	case err != nil:
		return "", err
	case record.Format > backend.VolumeFormat:
		return "", fmt.Errorf("%s has format version %d and this release reads up to %d: upgrade the driver", p.config.Dir, record.Format, backend.VolumeFormat)
	case !backend.Key(record.ID).Valid():
		return "", fmt.Errorf("%s in %s holds no valid id: restore it as docs/format.md describes", poolFile, p.config.Dir)
	}
	if now.ID = record.ID; now != last {
		err = sys.WriteJSON(p.config.State, sightingFile, now, sys.SurvivesPowerCut)
	}
	return record.ID, err
}

func (p *Pool) initialise() (poolRecord, error) {
	if err := sys.Step("make "+volumesDir, func() error { return p.root.MkdirAll(volumesDir, 0o700) }); err != nil {
		return poolRecord{}, fmt.Errorf("%w: make %s writable", err, p.config.Dir)
	}
	// A new id would cut every stored volume off from its claim.
	if keys, err := p.keys(""); err != nil || len(keys) > 0 {
		return poolRecord{}, errors.Join(err, fmt.Errorf("%s holds volumes but no %s: restore it as docs/format.md describes", p.config.Dir, poolFile))
	}
	var id [16]byte
	_, _ = rand.Read(id[:])
	record := poolRecord{Format: backend.VolumeFormat, ID: hex.EncodeToString(id[:])}
	return record, sys.WriteJSON(p.root, poolFile, record, sys.SurvivesPowerCut)
}
