// Package errs names the kinds of failure that callers tell apart.
package errs

import "fmt"

// Kind is a class of failure. Test for one with errors.Is.
type Kind string

// The kinds. An error of no kind is an unexpected failure.
const (
	Invalid      Kind = "invalid request"
	NotFound     Kind = "not found"
	Conflict     Kind = "exists with other settings"
	OutOfRange   Kind = "size out of range"
	NoSpace      Kind = "no space"
	NoPool       Kind = "no such pool"
	Busy         Kind = "another call is running"
	InUse        Kind = "in use"
	Precondition Kind = "not possible in this state"
	Damaged      Kind = "damaged"
	Unavailable  Kind = "unavailable"
)

func (k Kind) Error() string { return string(k) }

// Errorf formats an error of this kind. The kind adds nothing to the text.
func (k Kind) Errorf(format string, args ...any) error {
	return kinded{k, fmt.Errorf(format, args...)}
}

type kinded struct {
	kind Kind
	error
}

// Unwrap puts the kind first, so that errors.As finds the outermost one.
func (e kinded) Unwrap() []error { return []error{e.kind, e.error} }
