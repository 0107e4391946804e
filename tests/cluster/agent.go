package cluster

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os/exec"

	"github.com/headroom-csi/headroom/tests/lab"
)

const agentPort = ":7000"

type agentRequest struct {
	Args  []string
	Input []byte
}

// Agent is a service on each node, in the place of sshd. It runs the programs that OnNode sends.
func Agent() error {
	return http.ListenAndServe(agentPort, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request agentRequest
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil || len(request.Args) == 0 {
			http.Error(w, "expected a command line", http.StatusBadRequest)
			return
		}
		cmd := exec.CommandContext(r.Context(), request.Args[0], request.Args[1:]...)
		cmd.Stdin = bytes.NewReader(request.Input)
		output, err := lab.Output(cmd)
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		_, _ = io.WriteString(w, output)
	}))
}
