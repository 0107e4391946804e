package cluster

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// The addresses in the cluster's private network. The second is that of the Service "kubernetes".
const (
	hostAddress    = "192.168.77.1"
	serviceAddress = "10.96.0.1"
)

func nodeAddress(index int) string { return fmt.Sprint("192.168.77.", 11+index) }
func podNetwork(index int) string  { return fmt.Sprintf("10.244.%d.0/24", 1+index) }

// Pod Security is enforced, as in many real clusters.
const admission = `apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration:
      apiVersion: pod-security.admission.config.k8s.io/v1
      kind: PodSecurityConfiguration
      defaults: {enforce: baseline}
`

// The audit log shows what the driver's own code asks of the API.
const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: Metadata, userGroups: ["system:serviceaccounts:` + Namespace + `"]}
`

// OwnRequests counts the API requests that the driver's own code has made, apart from watches.
func (c *Cluster) OwnRequests() (count int, err error) {
	log, err := os.ReadFile(c.path("audit.log"))
	for line := range strings.Lines(string(log)) {
		if strings.Contains(line, `"userAgent":"headroom/`) && !strings.Contains(line, `"verb":"watch"`) {
			count++
		}
	}
	return count, err
}

// Answers are cached for as long as kubeadm has them cached, missing names too.
const corefile = `.:53 {
  kubernetes cluster.local {
    kubeconfig %s lab
    ttl 30
  }
  cache 30
}
`

// setEntrance gives the administrator's kubeconfig the address that leads to the API server from outside.
func (c *Cluster) setEntrance(address string) error {
	config, err := clientcmd.LoadFromFile(c.Kubeconfig())
	if err != nil {
		return err
	}
	config.Clusters["lab"].Server = "https://" + address
	return clientcmd.WriteToFile(*config, c.Kubeconfig())
}

// writeSettings writes the keys and configuration files.
func (c *Cluster) writeSettings() error {
	addresses := []net.IP{net.ParseIP(hostAddress), net.ParseIP(serviceAddress), net.IPv4(127, 0, 0, 1)}
	certificate, key, err := cert.GenerateSelfSignedCertKey("kubernetes.default.svc", addresses, nil)
	if err != nil {
		return err
	}
	accountKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	var tokens string
	kubeconfig := func(path, user, group string) {
		token := rand.Text()
		tokens += fmt.Sprintf("%s,%s,%[2]s,%s\n", token, user, group)
		err = errors.Join(err, clientcmd.WriteToFile(api.Config{
			Clusters:       map[string]*api.Cluster{"lab": {Server: "https://" + hostAddress, CertificateAuthorityData: certificate}},
			AuthInfos:      map[string]*api.AuthInfo{"lab": {Token: token}},
			Contexts:       map[string]*api.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
			CurrentContext: "lab",
		}, path))
	}
	kubeconfig(c.Kubeconfig(), "admin", "system:masters")
	kubeconfig(c.path("inner.kubeconfig"), "control-plane", "system:masters")
	kubeconfig(c.path("kube-proxy.kubeconfig"), "system:kube-proxy", "system:node-proxiers")
	for _, node := range Nodes {
		kubeconfig(c.path(node, "kubeconfig"), "system:node:"+node, "system:nodes")
	}
	for name, text := range map[string]string{
		"tls.crt": string(certificate), "tls.key": string(key), "accounts.key": string(accountKey), "tokens": tokens,
		"admission.yaml": admission, "audit.yaml": auditPolicy,
		"Corefile": fmt.Sprintf(corefile, c.path("inner.kubeconfig")),
	} {
		err = errors.Join(err, os.WriteFile(c.path(name), []byte(text), 0o600))
	}
	return err
}

// controlPlane returns the command line of each part. They run in the cluster's directory.
func (c *Cluster) controlPlane() map[string][]string {
	client := []string{"--kubeconfig=inner.kubeconfig", "--leader-elect=false", "--secure-port=0"}
	parts := map[string][]string{
		"etcd": {"--data-dir=etcd", "--unsafe-no-fsync"},
		"kube-apiserver": {
			"--etcd-servers=http://127.0.0.1:2379", "--secure-port=443", "--advertise-address=" + hostAddress,
			"--service-cluster-ip-range=" + serviceAddress + "/24", "--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key",
			"--token-auth-file=tokens", "--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction",
			"--admission-control-config-file=admission.yaml", "--allow-privileged", "--kubelet-preferred-address-types=InternalIP",
			"--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key",
			"--service-account-issuer=https://kubernetes.default.svc", "--audit-policy-file=audit.yaml", "--audit-log-path=audit.log",
		},
		"kube-controller-manager": append([]string{"--root-ca-file=tls.crt", "--service-account-private-key-file=accounts.key"}, client...),
		"kube-scheduler":          client,
		"coredns":                 {"-conf=Corefile"},
	}
	for name, args := range parts {
		parts[name] = append([]string{filepath.Join(c.Tools, "bin", name)}, args...)
	}
	parts["snapshot-controller"] = []string{
		filepath.Join(c.Sidecars, "snapshot-controller"), "--kubeconfig=inner.kubeconfig", "--feature-gates=CSIVolumeGroupSnapshot=false",
	}
	return parts
}
