package fs

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// Options is a list of single mount options. Later ones win.
type Options []string

// ParseOptions splits options that were joined by commas and drops those that mean nothing to the kernel.
func ParseOptions(flags []string) (Options, error) {
	var options Options
	for _, flag := range flags {
		// An SELinux context holds commas inside quotes.
		quoted := false
		split := strings.FieldsFunc(flag, func(r rune) bool {
			quoted = quoted != (r == '"')
			return r == ',' && !quoted
		})
		if quoted || strings.ContainsRune(flag, 0) {
			return nil, errs.Invalid.Errorf("the mount option %.40q has an open quote or a NUL: correct it", optionName(flag))
		}
		for _, option := range split {
			name, value, hasValue := strings.Cut(option, "=")
			if option = strings.TrimSpace(name); hasValue {
				option += "=" + strings.TrimSpace(value)
			}
			options = append(options, forKernel(option)...)
		}
	}
	return options, nil
}

// forKernel returns what mount(8) would tell the kernel for an option.
func forKernel(option string) Options {
	switch option {
	case "user", "users":
		return Options{"noexec", "nosuid", "nodev"}
	case "owner", "group":
		return Options{"nosuid", "nodev"}
	case "", "defaults", "auto", "noauto", "nofail", "_netdev", "nouser", "nousers", "noowner", "nogroup",
		"silent", "loud", "iversion", "noiversion", "norelatime":
		return nil
	}
	name := strings.ToLower(optionName(option))
	isComment := name == "comment" || strings.HasPrefix(name, "x-")
	// These ask mount(8) for more than a mount. The filesystem refuses them by name.
	isAction := strings.HasPrefix(name, "x-mount.") && name != "x-mount.mkdir"
	if isComment && !isAction {
		return nil
	}
	return Options{option}
}

// optionName leaves out the value, which may be secret.
func optionName(option string) string {
	name, _, _ := strings.Cut(option, "=")
	return name
}

// perMount holds the options that belong to one mount rather than to the filesystem.
var perMount = map[string]struct{ clear, set int }{
	"ro":            {set: unix.MOUNT_ATTR_RDONLY},
	"rw":            {clear: unix.MOUNT_ATTR_RDONLY},
	"nosuid":        {set: unix.MOUNT_ATTR_NOSUID},
	"suid":          {clear: unix.MOUNT_ATTR_NOSUID},
	"nodev":         {set: unix.MOUNT_ATTR_NODEV},
	"dev":           {clear: unix.MOUNT_ATTR_NODEV},
	"noexec":        {set: unix.MOUNT_ATTR_NOEXEC},
	"exec":          {clear: unix.MOUNT_ATTR_NOEXEC},
	"nodiratime":    {set: unix.MOUNT_ATTR_NODIRATIME},
	"diratime":      {clear: unix.MOUNT_ATTR_NODIRATIME},
	"nosymfollow":   {set: unix.MOUNT_ATTR_NOSYMFOLLOW},
	"symfollow":     {clear: unix.MOUNT_ATTR_NOSYMFOLLOW},
	"noatime":       {unix.MOUNT_ATTR__ATIME, unix.MOUNT_ATTR_NOATIME},
	"strictatime":   {unix.MOUNT_ATTR__ATIME, unix.MOUNT_ATTR_STRICTATIME},
	"relatime":      {clear: unix.MOUNT_ATTR__ATIME},
	"atime":         {clear: unix.MOUNT_ATTR_NOATIME},
	"nostrictatime": {clear: unix.MOUNT_ATTR_STRICTATIME},
}

func (o Options) attributes() (attributes int) {
	for _, option := range o {
		effect := perMount[option]
		attributes = attributes&^effect.clear | effect.set
	}
	return attributes
}

// ReadOnly reports whether the options forbid writing.
func (o Options) ReadOnly() bool { return o.attributes()&unix.MOUNT_ATTR_RDONLY != 0 }

// forFilesystem returns the options that every mount of the filesystem shares.
func (o Options) forFilesystem() Options {
	return slices.DeleteFunc(slices.Clone(o), func(option string) bool {
		_, ok := perMount[option]
		return ok
	})
}

// Equal reports whether two lists ask for the same mount.
func (o Options) Equal(other Options) bool {
	return o.attributes() == other.attributes() && o.CanShare(other)
}

// CanShare reports whether two lists ask the same of the filesystem itself.
func (o Options) CanShare(other Options) bool {
	set := func(o Options) Options { return slices.Compact(slices.Sorted(slices.Values(o.forFilesystem()))) }
	return slices.Equal(set(o), set(other))
}

// CheckWithin fails, naming it, if an option could only have been set when the filesystem was first mounted.
func (o Options) CheckWithin(first Options) error {
	for _, option := range o.forFilesystem() {
		if !slices.Contains(first, option) {
			return errs.Invalid.Errorf("the mount option %.40q applies to the whole filesystem, which was staged without it: stage it with the same options", optionName(option))
		}
	}
	return nil
}
