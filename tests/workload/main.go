// Command workload is the application in the test cluster's pods. It writes
// records to each volume under /volumes, and reports on them over HTTP.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/tests/records"
)

type volume struct {
	path, data string
	found      int64
	writer     *records.Writer
}

func main() {
	paths, _ := filepath.Glob("/volumes/*")
	for _, path := range paths {
		v := &volume{path: path, data: path}
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			v.data = filepath.Join(path, "records")
		}
		var err error
		if v.found, err = records.Count(v.data); err == nil || errors.Is(err, os.ErrNotExist) {
			v.writer, err = records.Start(v.data, v.found, 500*time.Millisecond)
		}
		if err != nil {
			log.Fatal(err)
		}
		for name, action := range map[string]func(*http.Request) error{"state": nil, "await": v.await, "fill": v.fill} {
			http.Handle("/"+filepath.Base(path)+"/"+name, v.handler(action))
		}
	}
	log.Fatal(http.ListenAndServe(":8080", nil))
}

func number(r *http.Request, name string) int64 {
	value, _ := strconv.ParseInt(r.FormValue(name), 10, 64)
	return value
}

// handler answers with the state after an action. With no action, it also checks the records.
func (v *volume) handler(action func(*http.Request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		state := records.State{Found: v.found, Acknowledged: v.writer.Acknowledged()}
		var err, sizeErr error
		if action != nil {
			err = action(r)
		} else {
			state.Readable, err = records.Count(v.data)
			err = errors.Join(err, v.writer.Err())
		}
		if state.Size, state.Available, sizeErr = v.size(); errors.Join(err, sizeErr) != nil {
			http.Error(w, errors.Join(err, sizeErr).Error(), http.StatusConflict)
			return
		}
		_ = json.NewEncoder(w).Encode(state)
	}
}

func (v *volume) size() (total, available int64, err error) {
	if v.data != v.path {
		var stat unix.Statfs_t
		err := unix.Statfs(v.path, &stat)
		return int64(stat.Blocks) * stat.Frsize, int64(stat.Bavail) * stat.Frsize, err
	}
	device, err := os.Open(v.path)
	if err != nil {
		return 0, 0, err
	}
	defer device.Close()
	total, err = device.Seek(0, io.SeekEnd)
	return total, 0, err
}

// await returns when the volume is larger than the parameter "above".
func (v *volume) await(r *http.Request) error {
	for ; r.Context().Err() == nil; time.Sleep(5 * time.Millisecond) {
		if size, _, err := v.size(); err != nil || size > number(r, "above") {
			return err
		}
	}
	return r.Context().Err()
}

// fill writes "files" new files of "bytes" each, as fast as it can.
func (v *volume) fill(r *http.Request) error {
	dir, err := os.MkdirTemp(v.path, "fill")
	if err != nil {
		return err
	}
	chunk := make([]byte, 1<<20)
	for index := range number(r, "files") {
		file, err := os.Create(filepath.Join(dir, fmt.Sprint(index)))
		for left := number(r, "bytes"); left > 0 && err == nil; left -= int64(len(chunk)) {
			_, err = file.Write(chunk[:min(left, int64(len(chunk)))])
		}
		if err := errors.Join(err, file.Close()); err != nil {
			return err
		}
	}
	return nil
}
