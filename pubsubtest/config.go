package pubsubtest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/pubsub/pubsub/internal/proc"
)

// QuickDeadLettering is an AdvancedConfig for a node that is restarted while delays run out. A waiting queue that is back
// before its target tries again after 2 s, where RabbitMQ as it is shipped waits three minutes.
const QuickDeadLettering = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 2000}]}]."

// BrokerOptions configures a throwaway node. The zero value is RabbitMQ as it is shipped, with no plugins.
type BrokerOptions struct {
	// Config holds extra lines of rabbitmq.conf, such as "consumer_timeout = 1000". Default none.
	Config []string
	// AdvancedConfig is the whole of advanced.config, such as "[{rabbit, [{channel_tick_interval, 100}]}].".
	// Default none.
	AdvancedConfig string
	// Plugins names the plugins to enable. One that listens needs a loopback address in Config. Default none.
	Plugins []string
	// TLS adds a TLS listener beside the plain one. Default none.
	TLS *TLSOptions
}

// TLSOptions configures a node's TLS listener.
type TLSOptions struct {
	// CA issues the node's certificate and vouches for clients'. It is required.
	CA *CA
	// Hosts are the names and IP addresses in the node's certificate. Default localhost and 127.0.0.1.
	Hosts []string
	// RequireClientCert refuses clients without a certificate from CA. Default false.
	RequireClientCert bool
}

// Indexes into a node's reserved ports.
const (
	amqpPort = iota
	tlsPort
	distPort
	nodePorts
)

func (b *Broker) path(name string) string { return filepath.Join(b.box.Dir, name) }

// configure writes the node's files. A seed is a running node to form a cluster with.
func (b *Broker) configure(opts BrokerOptions, seed *Broker) error {
	files := map[string]string{
		".erlang.cookie":  b.net.cookie,
		"enabled_plugins": "[" + strings.Join(opts.Plugins, ",") + "].\n",
		"advanced.config": cmp.Or(opts.AdvancedConfig, "[].") + "\n",
	}
	conf := []string{"listeners.tcp.default = " + b.Addr()}
	if seed != nil {
		conf = append(conf,
			"cluster_formation.peer_discovery_backend = classic_config",
			"cluster_formation.classic_config.nodes.1 = "+seed.name,
			"cluster_formation.classic_config.nodes.2 = "+b.name)
	}
	if t := opts.TLS; t != nil {
		if t.CA == nil {
			return errors.New("TLS.CA is nil: make one with NewCA")
		}
		cert, err := t.CA.ServerCert(t.Hosts...)
		if err != nil {
			return err
		}
		files["ca.pem"], files["cert.pem"], files["key.pem"] = string(t.CA.PEM()), string(cert.CertPEM), string(cert.KeyPEM)
		b.tlsAddr = proc.Addr(b.box.Ports[tlsPort])
		// The paths are relative to the node's working directory, as rabbitmq.conf cannot quote every path.
		conf = append(conf,
			"listeners.ssl.default = "+b.tlsAddr,
			"ssl_options.cacertfile = ca.pem",
			"ssl_options.certfile = cert.pem",
			"ssl_options.keyfile = key.pem",
			"ssl_options.verify = verify_peer",
			"ssl_options.fail_if_no_peer_cert = "+strconv.FormatBool(t.RequireClientCert))
	}
	files["rabbitmq.conf"] = strings.Join(append(conf, opts.Config...), "\n") + "\n"

	for name, text := range files {
		if err := os.WriteFile(b.path(name), []byte(text), 0o600); err != nil {
			return err
		}
	}
	return b.linkPlugins(len(opts.Plugins) > 0)
}

// linkPlugins fills the node's plugins folder, which also holds RabbitMQ's own libraries. A node loads every plugin that
// it sees, enabled or not, and that is half of its start-up time.
func (b *Broker) linkPlugins(all bool) error {
	installed := filepath.Join(b.net.sbin, "..", "plugins")
	entries, err := os.ReadDir(installed)
	if err != nil {
		return err
	}
	if err := os.Mkdir(b.path("plugins"), 0o700); err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if !all && strings.HasPrefix(name, "rabbitmq_") && !strings.HasPrefix(name, "rabbitmq_prelaunch") {
			continue
		}
		if err := os.Symlink(filepath.Join(installed, name), filepath.Join(b.path("plugins"), name)); err != nil {
			return err
		}
	}
	return nil
}

// env is the environment of the node and its tools. It shuts out the settings of any RabbitMQ the machine runs.
func (b *Broker) env() []string {
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "RABBITMQ_") || strings.HasPrefix(v, "ERL_")
	})
	return append(inherited,
		"HOME="+b.box.Dir, // for the cookie
		"PATH="+b.net.erlang+string(os.PathListSeparator)+os.Getenv("PATH"),
		fmt.Sprint("ERL_EPMD_PORT=", b.net.box.Ports[0]),
		// Every Erlang VM reads these, the node's short-lived children too. None may start an epmd, which would be a
		// daemon, listen beyond loopback, or spin while idle.
		"ERL_AFLAGS=-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none",
		"ERL_CRASH_DUMP_SECONDS=0",
		"RABBITMQ_NODENAME="+b.name,
		fmt.Sprint("RABBITMQ_DIST_PORT=", b.box.Ports[distPort]),
		"RABBITMQ_CTL_DIST_PORT_MIN=0",
		"RABBITMQ_CTL_DIST_PORT_MAX=0",
		"RABBITMQ_CONF_ENV_FILE="+b.path("absent"),
		"RABBITMQ_CONFIG_FILE="+b.path("rabbitmq.conf"),
		"RABBITMQ_CONFIG_FILES="+b.path("absent"),
		"RABBITMQ_ADVANCED_CONFIG_FILE="+b.path("advanced.config"),
		"RABBITMQ_ENABLED_PLUGINS_FILE="+b.path("enabled_plugins"),
		"RABBITMQ_PLUGINS_DIR="+b.path("plugins"),
		"RABBITMQ_MNESIA_BASE="+b.path("data"),
		"RABBITMQ_LOG_BASE="+b.path("log"),
		"RABBITMQ_LOGS=-",
		"RABBITMQ_SCHEDULER_BIND_TYPE=u", // nodes share the processors
		// Allowing input makes the script exec the VM, so that signals reach it directly.
		"RABBITMQ_ALLOW_INPUT=true",
		// On newer Erlang, RabbitMQ 3.10 assumes 1,024 file handles. Quorum queues reserve five each, and it then stops
		// accepting connections.
		"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=-noinput -rabbit file_handles_high_watermark 100000",
	)
}
