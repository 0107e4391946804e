package plugin

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/headroom-csi/headroom/pkg/repair"
)

func (s *session) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Find what is set up wrongly or stuck, and print the fix", Args: cobra.NoArgs, RunE: s.running(s.doctor)}
	s.offerAllNamespaces(cmd)
	s.offerOutput(cmd)
	return cmd
}

func (s *session) doctor(ctx context.Context, _ []string) error {
	c, err := s.loadForDoctor(ctx)
	if err != nil {
		return err
	}
	diagnosis := c.Diagnose(s.namespace)
	err = show(s, diagnosis, func() {
		s.printDiagnosis(diagnosis)
		s.noteUnchecked(c)
	})
	if err == nil && !diagnosis.Healthy() {
		return ErrFindings
	}
	return err
}

func (s *session) printDiagnosis(diagnosis repair.Diagnosis) {
	for _, f := range diagnosis.Findings {
		if f.Advice {
			f.Object = "advice: " + f.Object
		}
		s.sayf("%s: %s", f.Object, f.Problem)
		if f.Fix != "" {
			s.sayf("  fix: %s", f.Fix)
		}
	}
	switch {
	case len(diagnosis.Findings) > 0:
	case len(diagnosis.Unchecked) > 0:
		s.sayf("The check is incomplete.")
	default:
		s.sayf("Found nothing wrong.")
	}
}
