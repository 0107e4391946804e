package plugin

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"sigs.k8s.io/yaml"
)

var outputs = []string{"json", "yaml", "wide"}

func (s *session) offerOutput(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&s.output, "output", "o", "", strings.Join(outputs, ", "))
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(outputs, cobra.ShellCompDirectiveNoFileComp))
}

func (s *session) checkOutput() error {
	if s.output = strings.ToLower(s.output); s.output != "" && !slices.Contains(outputs, s.output) {
		return fmt.Errorf("--output %q: use json, yaml or wide", s.output)
	}
	return nil
}

// show prints a result in the chosen format. forPeople prints the default and the wide one.
func show[T any](s *session, result T, forPeople func()) (err error) {
	var text []byte
	switch s.output {
	case "json":
		text, err = json.MarshalIndent(result, "", "  ")
	case "yaml":
		text, err = yaml.Marshal(result)
	default:
		forPeople()
		return nil
	}
	if err == nil {
		_, err = fmt.Fprintln(s.out, strings.TrimSpace(string(text)))
	}
	return err
}

// plain keeps text from the cluster from steering the terminal.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

func (s *session) sayf(format string, args ...any) {
	_, _ = fmt.Fprintln(s.out, plain(fmt.Sprintf(format, args...)))
}

func (s *session) notef(format string, args ...any) {
	_, _ = fmt.Fprintln(s.errOut, plain(fmt.Sprintf(format, args...)))
}

type row struct {
	cells []string
	// alarming rows are red on a terminal.
	alarming bool
}

func (s *session) table(header []string, rows []row) {
	var aligned strings.Builder
	writer := tabwriter.NewWriter(&aligned, 0, 0, 3, ' ', 0)
	rows = append([]row{{cells: header}}, rows...)
	for _, r := range rows {
		for _, cell := range r.cells {
			_, _ = fmt.Fprint(writer, plain(cell), "\t")
		}
		_, _ = fmt.Fprintln(writer)
	}
	_ = writer.Flush()
	file, isFile := s.out.(*os.File)
	colour := isFile && term.IsTerminal(int(file.Fd())) && os.Getenv("NO_COLOR") == ""
	var text strings.Builder
	for i, line := range slices.Collect(strings.Lines(aligned.String())) {
		if line = strings.TrimRight(line, " \n"); colour && rows[i].alarming {
			line = "\x1b[31m" + line + "\x1b[0m"
		}
		text.WriteString(line + "\n")
	}
	_, _ = fmt.Fprint(s.out, text.String())
}

func bar(share float64) string {
	const width = 10
	filled := min(max(int(share*width+0.5), 0), width)
	return fmt.Sprintf("[%s%s] %3.0f%%", strings.Repeat("#", filled), strings.Repeat(".", width-filled), 100*share)
}
