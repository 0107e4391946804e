package driver

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"time"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// checkShared refuses a path where a mount would stay inside our container, while the pod wrote to the node's own disk.
func (n *Node) checkShared(path string) error {
	if n.KubeletDir == "" || strings.HasPrefix(filepath.Clean(path), filepath.Clean(n.KubeletDir)+"/") {
		return nil
	}
	return errs.Precondition.Errorf("%.256s is not under %s, so no pod would see a mount there: set node.kubeletDir to kubelet's real root directory", path, n.KubeletDir)
}

// CheckKubeletDir fails if kubelet knows its root directory by another name, such as a symbolic link's target.
// Nothing is sent: a connection to a socket tells the path that its server gave it.
func CheckKubeletDir(ctx context.Context, dir string) error {
	if dir == "" {
		return nil
	}
	dir = filepath.Clean(dir)
	dialer := net.Dialer{Timeout: 5 * time.Second}
	conn, err := dialer.DialContext(ctx, "unix", filepath.Join(dir, "pod-resources", "kubelet.sock"))
	if err != nil {
		return fmt.Errorf("%w: %w", volume.ErrUndecided, err)
	}
	defer func() { _ = conn.Close() }()
	root := filepath.Dir(filepath.Dir(conn.RemoteAddr().String()))
	if filepath.IsAbs(root) && root != dir {
		return fmt.Errorf("kubelet's root directory is %s, not %s, so no pod would see its volume: set node.kubeletDir to %[1]s", root, dir)
	}
	return nil
}
