// Package plugin holds the commands of `kubectl headroom`. They act with the user's own
// rights: the controller is only ever asked to describe the nodes' storage.
package plugin

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/repair"
)

// ErrFindings means that a check ran and found something or was incomplete, which it has printed.
var ErrFindings = errors.New("there are findings")

// session is the flags and connections that the commands share.
type session struct {
	loader          *clientcmd.ClientConfigLoadingRules
	overrides       clientcmd.ConfigOverrides
	driverNamespace string
	allNamespaces   bool
	output          string
	yes, dryRun     bool

	in          io.Reader
	out, errOut io.Writer
	config      *rest.Config
	client      kubernetes.Interface
	dynamic     dynamic.Interface
	namespace   string
	// ask asks one controller pod about the nodes.
	ask func(ctx context.Context, pod string) (repair.Replica, error)
}

// Command returns the plugin's root command.
func Command() *cobra.Command {
	s := &session{loader: clientcmd.NewDefaultClientConfigLoadingRules()}
	root := &cobra.Command{
		Use:           "kubectl-headroom",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl headroom"},
		Short:         "Inspect, grow and repair headroom-csi volumes",
		Long:          "Inspect, grow and repair headroom-csi volumes.\n\nThe exit code is 0 on success, 1 on an error, and 2 if doctor or orphans finds something, or if they or status could not check everything.",
		Version:       driver.Version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	flags := root.PersistentFlags()
	flags.StringVar(&s.loader.ExplicitPath, "kubeconfig", "", "the kubeconfig file to use")
	flags.StringVar(&s.overrides.CurrentContext, "context", "", "the kubeconfig context to use")
	flags.StringVarP(&s.overrides.Context.Namespace, "namespace", "n", "", "the namespace to act in")
	flags.StringVar(&s.overrides.AuthInfo.Impersonate, "as", "", "the user to impersonate")
	flags.StringVar(&s.driverNamespace, "driver-namespace", "headroom-system", "the namespace that the driver is installed in")
	root.AddCommand(s.statusCommand(), s.resizeCommand(), s.doctorCommand(), s.orphansCommand(), s.retireCommand(), s.adoptCommand())
	_ = root.RegisterFlagCompletionFunc("namespace", s.completing(func(ctx context.Context) ([]string, error) {
		list, err := s.client.CoreV1().Namespaces().List(ctx, meta.ListOptions{})
		return namesOf("", list.Items), err
	}))
	return root
}

func (s *session) connect(cmd *cobra.Command) (err error) {
	s.in, s.out, s.errOut = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(s.loader, &s.overrides)
	if s.config, err = kubeconfig.ClientConfig(); err != nil {
		return err
	}
	if s.namespace, _, err = kubeconfig.Namespace(); err != nil {
		return err
	}
	if s.allNamespaces {
		s.namespace = meta.NamespaceAll
	}
	s.config.QPS, s.config.Burst = 50, 100
	s.ask = s.askController
	if s.dynamic, err = dynamic.NewForConfig(s.config); err != nil {
		return err
	}
	s.client, err = kubernetes.NewForConfig(s.config)
	return err
}

// running makes a command's body, which runs once the flags are checked and the client is made.
func (s *session) running(body func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := s.checkOutput(); err != nil {
			return err
		}
		if err := s.connect(cmd); err != nil {
			return err
		}
		return body(cmd.Context(), args)
	}
}

func (s *session) completing(list func(context.Context) ([]string, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
		if s.connect(cmd) == nil {
			names, _ = list(cmd.Context())
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func namesOf[T any, P interface {
	*T
	GetName() string
}](prefix string, items []T) (names []string) {
	for i := range items {
		names = append(names, prefix+P(&items[i]).GetName())
	}
	return names
}

func (s *session) offerAllNamespaces(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&s.allNamespaces, "all-namespaces", "A", false, "look at the claims of every namespace")
}

func (s *session) offerDryRun(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&s.dryRun, "dry-run", false, "check and say what would be done, and change nothing")
}

func (s *session) dryRunSuffix() string {
	if s.dryRun {
		return " (dry run)"
	}
	return ""
}

func (s *session) offerYes(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&s.yes, "yes", "y", false, "do not ask for confirmation")
}

// confirm makes the user type a word, so that a stray Enter destroys nothing.
func (s *session) confirm(word string) error {
	if s.yes {
		return nil
	}
	s.notef("Type %q to go on:", word)
	if answer, _ := bufio.NewReader(s.in).ReadString('\n'); strings.TrimSpace(answer) != word {
		return fmt.Errorf("not confirmed, so nothing was changed: type %q, or pass --yes", word)
	}
	return nil
}
