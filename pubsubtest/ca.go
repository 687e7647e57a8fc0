package pubsubtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"slices"
	"time"
)

// CA is a certificate authority that lives in memory. It is safe for concurrent use.
type CA struct{ root Cert }

// Cert is a certificate with its private key, valid for a year.
type Cert struct {
	TLS     tls.Certificate // for tls.Config.Certificates
	CertPEM []byte
	KeyPEM  []byte
}

// NewCA makes an authority with a new key.
func NewCA() (*CA, error) {
	root, err := issue(&x509.Certificate{
		Subject:               pkix.Name{CommonName: "pubsubtest CA " + rand.Text()},
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign,
	}, nil)
	if err != nil {
		return nil, err
	}
	return &CA{root: root}, nil
}

// PEM returns the authority's own certificate.
func (ca *CA) PEM() []byte { return slices.Clone(ca.root.CertPEM) }

// Pool returns a new pool that trusts this authority alone, for tls.Config.RootCAs.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.root.TLS.Leaf)
	return pool
}

// ServerCert issues a certificate for the given names and IP addresses, by default localhost and 127.0.0.1.
func (ca *CA) ServerCert(hosts ...string) (Cert, error) {
	if len(hosts) == 0 {
		hosts = []string{"localhost", "127.0.0.1"}
	}
	template := leaf(hosts[0], x509.ExtKeyUsageServerAuth)
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return issue(template, &ca.root.TLS)
}

// ClientCert issues a client certificate with the given common name.
func (ca *CA) ClientCert(name string) (Cert, error) {
	return issue(leaf(name, x509.ExtKeyUsageClientAuth), &ca.root.TLS)
}

func leaf(name string, usage x509.ExtKeyUsage) *x509.Certificate {
	return &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{usage},
	}
}

// issue signs template with parent, or with its own new key if parent is nil.
func issue(template *x509.Certificate, parent *tls.Certificate) (Cert, error) {
	fail := func(err error) (Cert, error) {
		return Cert{}, fmt.Errorf("pubsubtest: issue certificate for %q: %w", template.Subject.CommonName, err)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return fail(err)
	}
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	certDER, err := x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey)
	if err != nil {
		return fail(err)
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return fail(err)
	}
	cert := Cert{
		CertPEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		KeyPEM:  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
	}
	if cert.TLS, err = tls.X509KeyPair(cert.CertPEM, cert.KeyPEM); err != nil {
		return fail(err)
	}
	return cert, nil
}
