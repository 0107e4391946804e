package sys

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Sync makes a file, or the names in a directory, durable.
func Sync(root *os.Root, name string) error {
	return Step("sync "+name, func() error {
		file, err := root.Open(name)
		if err != nil {
			return err
		}
		return errors.Join(file.Sync(), file.Close())
	})
}

// Rename renames within root.
func Rename(root *os.Root, from, to string) error {
	return Step("rename "+from, func() error { return root.Rename(from, to) })
}

// Durability says what a written file must survive.
type Durability bool

// The choices of Durability.
const (
	SurvivesKill     Durability = false
	SurvivesPowerCut Durability = true
)

// WriteJSON replaces a file atomically.
func WriteJSON[T any](root *os.Root, name string, value T, durability Durability) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	sync := func(name string) error {
		if durability == SurvivesKill {
			return nil
		}
		return Sync(root, name)
	}
	temporary := name + ".tmp"
	if err := Step("write "+name, func() error { return root.WriteFile(temporary, append(data, '\n'), 0o600) }); err != nil {
		return err
	}
	if err := sync(temporary); err != nil {
		return err
	}
	if err := Rename(root, temporary, name); err != nil {
		return err
	}
	return sync(filepath.Dir(name))
}

// ReadJSON reads what WriteJSON wrote.
func ReadJSON[T any](root *os.Root, name string) (T, error) {
	var value T
	data, err := root.ReadFile(name)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(data, &value); err != nil {
		return value, fmt.Errorf("%s: %w", filepath.Join(root.Name(), name), err)
	}
	return value, nil
}

// IgnoreMissing drops the error that says a file does not exist.
func IgnoreMissing(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
