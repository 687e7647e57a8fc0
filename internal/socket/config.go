package socket

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/message"
)

// completeConfig fills a private copy of a Config from the URI, with the same
// precedence as the driver's own dial functions.
func completeConfig(config amqp.Config, endpoint Endpoint, name string) (amqp.Config, error) {
	uri := endpoint.uri
	config.Recovery = nil // after its recovery, an old tag acknowledges a different message
	config.Locale = cmp.Or(config.Locale, "en_US")
	config.Vhost = cmp.Or(config.Vhost, uri.Vhost)
	config.ChannelMax = cmp.Or(config.ChannelMax, uri.ChannelMax)
	config.FrameSize = cmp.Or(config.FrameSize, message.FrameSize)
	config.Heartbeat = endpoint.heartbeat.OrElse(cmp.Or(config.Heartbeat, defaultHeartbeat))
	if len(config.Properties) == 0 {
		config.Properties = amqp.NewConnectionProperties()
	}
	config.Properties.SetClientConnectionName(name)

	var err error
	if config.SASL == nil {
		if config.SASL, err = mechanisms(uri); err != nil {
			return config, err
		}
	}
	if uri.Scheme != "amqps" {
		if config.TLSClientConfig != nil {
			return config, errors.New("Config.TLSClientConfig is set, but an amqp:// URI is not encrypted: use amqps://")
		}
		return config, nil
	}
	if config.TLSClientConfig == nil {
		if config.TLSClientConfig, err = tlsFromURI(uri); err != nil {
			return config, err
		}
	}
	config.TLSClientConfig.ServerName = cmp.Or(config.TLSClientConfig.ServerName, uri.Host)
	return config, nil
}

func mechanisms(uri amqp.URI) ([]amqp.Authentication, error) {
	if len(uri.AuthMechanism) == 0 {
		return []amqp.Authentication{uri.PlainAuth()}, nil
	}
	var all []amqp.Authentication
	for _, name := range uri.AuthMechanism {
		switch strings.ToUpper(name) {
		case "PLAIN":
			all = append(all, uri.PlainAuth())
		case "AMQPLAIN":
			all = append(all, uri.AMQPlainAuth())
		case "EXTERNAL":
			all = append(all, &amqp.ExternalAuth{})
		default:
			return nil, fmt.Errorf("auth_mechanism %q is not PLAIN, AMQPLAIN or EXTERNAL", name)
		}
	}
	return all, nil
}

// tlsFromURI reads the files anew for each dial, so they can be rotated.
func tlsFromURI(uri amqp.URI) (*tls.Config, error) {
	config := &tls.Config{ServerName: uri.ServerName, MinVersion: tls.VersionTLS12}
	if uri.CACertFile != "" {
		pem, err := os.ReadFile(uri.CACertFile)
		if err != nil {
			return nil, fmt.Errorf("cacertfile: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("cacertfile %q holds no PEM certificate", uri.CACertFile)
		}
	}
	if uri.CertFile != "" || uri.KeyFile != "" {
		certificate, err := tls.LoadX509KeyPair(uri.CertFile, uri.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("certfile and keyfile: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}
