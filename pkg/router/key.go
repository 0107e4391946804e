package router

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"

	"github.com/headroom-csi/headroom/pkg/driver"
)

// The objects that the controller makes in its namespace.
const (
	KeySecret            = "headroom-controller-key"
	CertificateConfigMap = "headroom-controller-certificate"
)

// NewKey returns a self-signed certificate and its key, as PEM.
func NewKey() (certificate, key []byte, err error) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: driver.Name}, NotBefore: time.Now(), NotAfter: time.Now().AddDate(100, 0, 0)}
	if certificate, err = x509.CreateCertificate(rand.Reader, template, template, public, private); err != nil {
		return nil, nil, err
	}
	key, err = x509.MarshalPKCS8PrivateKey(private)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), err
}

func owned(name string) meta.ObjectMeta {
	return meta.ObjectMeta{Name: name, Labels: map[string]string{"app.kubernetes.io/managed-by": driver.Name}}
}

// EnsureKey returns the key that all replicas share, making it if there is none, and publishes its certificate.
func EnsureKey(ctx context.Context, client coreclient.CoreV1Interface, namespace string) (key tls.Certificate, err error) {
	lostRace := func(err error) bool { return apierrors.IsAlreadyExists(err) || apierrors.IsConflict(err) }
	err = retry.OnError(retry.DefaultRetry, lostRace, func() error {
		secret, err := client.Secrets(namespace).Get(ctx, KeySecret, meta.GetOptions{})
		if apierrors.IsNotFound(err) {
			secret, err = createKey(ctx, client.Secrets(namespace))
		}
		if err != nil {
			return err
		}
		if key, err = tls.X509KeyPair(secret.Data[core.TLSCertKey], secret.Data[core.TLSPrivateKeyKey]); err != nil {
			return fmt.Errorf("the Secret %s holds no usable key (%w): delete it", KeySecret, err)
		}
		return publish(ctx, client.ConfigMaps(namespace), string(secret.Data[core.TLSCertKey]))
	})
	return key, err
}

func createKey(ctx context.Context, secrets coreclient.SecretInterface) (*core.Secret, error) {
	certificate, key, err := NewKey()
	if err != nil {
		return nil, err
	}
	data := map[string][]byte{core.TLSCertKey: certificate, core.TLSPrivateKeyKey: key}
	return secrets.Create(ctx, &core.Secret{ObjectMeta: owned(KeySecret), Type: core.SecretTypeTLS, Data: data}, meta.CreateOptions{})
}

func publish(ctx context.Context, configMaps coreclient.ConfigMapInterface, certificate string) error {
	data := map[string]string{core.TLSCertKey: certificate}
	present, err := configMaps.Get(ctx, CertificateConfigMap, meta.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = configMaps.Create(ctx, &core.ConfigMap{ObjectMeta: owned(CertificateConfigMap), Data: data}, meta.CreateOptions{})
	} else if err == nil && present.Data[core.TLSCertKey] != certificate {
		present.Data = data
		_, err = configMaps.Update(ctx, present, meta.UpdateOptions{})
	}
	return err
}

// Pin trusts exactly the certificate that Published returns, as PEM. It is
// asked again only when a controller shows another, which is how a rotation arrives.
type Pin struct {
	Published func(context.Context) (string, error)
	trusted   atomic.Pointer[pem.Block]
}

// PinFromConfigMap trusts the certificate that EnsureKey published.
func PinFromConfigMap(configMaps coreclient.ConfigMapInterface) *Pin {
	return &Pin{Published: func(ctx context.Context) (string, error) {
		published, err := configMaps.Get(ctx, CertificateConfigMap, meta.GetOptions{})
		if err != nil {
			return "", err
		}
		return published.Data[core.TLSCertKey], nil
	}}
}

func (p *Pin) matches(shown *x509.Certificate) bool {
	trusted := p.trusted.Load()
	return trusted != nil && bytes.Equal(trusted.Bytes, shown.Raw)
}

func (p *Pin) tlsConfig(ctx context.Context) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		// The pin replaces the check of names and issuers.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if p.matches(state.PeerCertificates[0]) {
				return nil
			}
			published, err := p.Published(ctx)
			if err != nil {
				return fmt.Errorf("cannot read the controller's certificate: %w", err)
			}
			block, _ := pem.Decode([]byte(published))
			if p.trusted.Store(block); !p.matches(state.PeerCertificates[0]) {
				return errors.New("its certificate is not the one in the ConfigMap " + CertificateConfigMap + ": restart the controllers")
			}
			return nil
		},
	}
}
