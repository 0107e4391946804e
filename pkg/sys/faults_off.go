//go:build !faults

package sys

func injectFault(string) error { return nil }
