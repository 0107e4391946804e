package lab

import (
	"cmp"
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// KernelVariable chooses one of the kernels in debianReleases.
const KernelVariable = "HEADROOM_LAB_KERNEL"

// debianReleases maps a version of Linux to the release of Debian that ships it.
var debianReleases = map[string]string{"5.10": "bullseye", "6.1": "bookworm", "6.12": "trixie"}

//go:embed init.sh
var initScript string

// bootModules are loaded before the root filesystem is there. The rest load on demand.
var bootModules = []string{"virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "overlay", "crc32c_generic", "ext4"}

// Cached returns a directory that fill has filled, now or in an earlier run. The name must say all that its content depends on.
func Cached(ctx context.Context, name string, fill func(dir string) error) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "headroom-lab", name)
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	lock, err := sys.TakeLock(ctx, dir+".lock", time.Hour)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if _, err := os.Stat(dir + ".done"); err == nil {
		return dir, nil
	}
	fmt.Println("lab: preparing", name)
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
		return "", err
	}
	if err := fill(dir); err != nil {
		return "", err
	}
	return dir, os.WriteFile(dir+".done", nil, 0o600)
}

// Digest returns a short hash for the name of a cached directory.
func Digest(parts ...string) string {
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(strings.Join(parts, "\x00"))))
}

// Kernel returns a directory with vmlinuz, initramfs and lib/modules. An empty version means that of the host's distribution.
func Kernel(ctx context.Context, version string) (string, error) {
	if runtime.GOARCH != "amd64" {
		return "", errors.New("the guest exists for amd64 only: run the tests as root on a host with the device mapper")
	}
	if version != "" && debianReleases[version] == "" {
		return "", fmt.Errorf("%s=%s: use one of %v", KernelVariable, version, slices.Sorted(maps.Keys(debianReleases)))
	}
	name := "kernel-" + Digest(version, initScript, strings.Join(bootModules, " "))
	return Cached(ctx, name, func(dir string) error {
		if err := unpackKernel(ctx, dir, debianReleases[version]); err != nil {
			return err
		}
		images, _ := filepath.Glob(filepath.Join(dir, "boot", "vmlinuz-*"))
		if len(images) != 1 {
			return fmt.Errorf("the kernel's packages hold %d kernels: choose one with %s", len(images), KernelVariable)
		}
		release := strings.TrimPrefix(filepath.Base(images[0]), "vmlinuz-")
		if _, err := os.Stat(filepath.Join(dir, "lib")); err != nil {
			_ = os.Symlink("usr/lib", filepath.Join(dir, "lib"))
		}
		_, err := Command(ctx, "depmod", "-b", dir, release)
		return cmp.Or(err, os.Rename(images[0], filepath.Join(dir, "vmlinuz")), makeInitramfs(ctx, dir, release))
	})
}

var kernelDependency = regexp.MustCompile(`Depends: (linux-(?:image|modules)\S*-[0-9]\S+)`)

// unpackKernel unpacks the kernel of a release of Debian, or else that of the host's distribution.
func unpackKernel(ctx context.Context, dir, debian string) error {
	if debian != "" {
		_, err := Command(ctx, "mmdebstrap", "--quiet", "--variant=extract", "--include=linux-image-amd64", debian, dir)
		return err
	}
	var packages []string
	listing, _ := Command(ctx, "apt-cache", "depends", "linux-image-amd64", "linux-image-generic")
	for _, match := range kernelDependency.FindAllStringSubmatch(listing, -1) {
		packages = append(packages, match[1])
		// Ubuntu ships the modules apart from the image.
		version, ok := strings.CutPrefix(match[1], "linux-image-")
		if ok && strings.HasSuffix(version, "-generic") {
			packages = append(packages, "linux-modules-"+version)
		}
	}
	if len(packages) == 0 {
		return errors.New("apt knows no kernel for the guest: run `apt-get update`, or run the tests as root on a host with the device mapper")
	}
	return UnpackPackages(ctx, dir, packages...)
}

// UnpackPackages downloads Debian packages and unpacks them in dir, installing nothing.
func UnpackPackages(ctx context.Context, dir string, packages ...string) error {
	download := exec.CommandContext(ctx, "apt-get", append([]string{"download"}, slices.Compact(slices.Sorted(slices.Values(packages)))...)...)
	download.Dir = dir
	if _, err := Output(download); err != nil {
		return err
	}
	archives, _ := filepath.Glob(filepath.Join(dir, "*.deb"))
	for _, archive := range archives {
		_, err := Command(ctx, "dpkg-deb", "-x", archive, dir)
		if err = cmp.Or(err, os.Remove(archive)); err != nil {
			return err
		}
	}
	return nil
}

func makeInitramfs(ctx context.Context, dir, version string) error {
	listing, err := Command(ctx, append([]string{"modprobe", "-d", dir, "-S", version, "--show-depends", "-a"}, bootModules...)...)
	if err != nil {
		return err
	}
	files := [][2]string{{"init", initScript}}
	for line := range strings.Lines(listing) {
		if fields := strings.Fields(line); fields[0] == "insmod" {
			unpack := map[string]string{".ko": "cat", ".xz": "xzcat", ".zst": "zstdcat"}[filepath.Ext(fields[1])]
			module, err := Command(ctx, unpack, fields[1])
			if err != nil {
				return err
			}
			if !slices.ContainsFunc(files, func(file [2]string) bool { return file[1] == module }) {
				files = append(files, [2]string{fmt.Sprintf("%02d.ko", len(files)), module})
			}
		}
	}
	busybox, err := os.ReadFile("/bin/busybox")
	if err != nil {
		return fmt.Errorf("%w: install busybox-static", err)
	}
	tree := filepath.Join(dir, "initramfs.d")
	if err := os.Mkdir(tree, 0o755); err != nil {
		return err
	}
	var names strings.Builder
	for _, file := range append(files, [2]string{"busybox", string(busybox)}) {
		names.WriteString(file[0] + "\n")
		if err := os.WriteFile(filepath.Join(tree, file[0]), []byte(file[1]), 0o755); err != nil {
			return err
		}
	}
	pack := exec.CommandContext(ctx, "cpio", "--create", "--format=newc", "--file", filepath.Join(dir, "initramfs"))
	pack.Dir, pack.Stdin = tree, strings.NewReader(names.String())
	_, err = Output(pack)
	return err
}
