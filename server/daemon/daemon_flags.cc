#include "server/daemon/daemon_flags.h"

#include <CLI/CLI.hpp>

#include "absl/strings/str_split.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr int kDefaultTensorFlowPort = 6009;  // As in TensorFlow's guide.
constexpr int kDefaultMetricsPort = 7433;

// An option whose text goes through `parse`, which returns a StatusOr.
template <typename Target, typename Parse>
CLI::Option* AddParsed(CLI::App& app, const std::string& name, Target& target, Parse parse,
                       const std::string& help) {
  return app.add_option_function<std::string>(
      name,
      [&target, name, parse](const std::string& text) {
        auto parsed = parse(text);
        if (!parsed.ok()) throw CLI::ValidationError(name, MessageOf(parsed.status()));
        target = *std::move(parsed);
      },
      help);
}

auto AddressWithPort(int port) {
  return [port](const std::string& text) { return ParseAddress(text, port); };
}

absl::StatusOr<std::vector<Network>> ParseNetworks(const std::string& text) {
  std::vector<Network> networks;
  for (const absl::string_view item : absl::StrSplit(text, absl::ByAnyChar(",\n"))) {
    ASSIGN_OR_RETURN(networks.emplace_back(), Network::Parse(item));
  }
  return networks;
}

absl::StatusOr<uint64_t> ParseSize(const std::string& text) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ParseBytes(text));
  if (bytes >= (64 << 10)) return bytes;
  return absl::InvalidArgumentError("'" + text + "' is below 64KiB: is its unit missing?");
}

absl::StatusOr<uint64_t> ParseReplySize(const std::string& text) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ParseSize(text));
  if (bytes <= (1 << 30)) return bytes;
  return absl::InvalidArgumentError("'" + text + "' is above the limit of 1GiB");
}

absl::StatusOr<absl::Duration> ParseHistory(const std::string& text) {
  ASSIGN_OR_RETURN(const absl::Duration length, ParseDuration(text));
  if (length >= absl::ZeroDuration() && length <= absl::Hours(7 * 24)) return length;
  return absl::InvalidArgumentError("'" + text + "' is not between 0s, for none, and 7 days");
}

void AddHostOptions(CLI::App& app, DaemonFlags& flags) {
  CoordinatorOptions& options = flags.coordinator;
  app.add_option("--name", options.host_name, "This host's name in captures (its host name)")
      ->type_name("NAME");
  app.add_option("--pod", options.pod,
                 "The Kubernetes pod that it serves, which may share its ports with other pods")
      ->type_name("NAMESPACE/NAME");
  app.add_option("--runtime-dir", options.runtime_dir,
                 "The folder of the sockets ($PLANETRACE_RUNTIME_DIR, else /tmp/planetrace-UID)")
      ->type_name("DIR");
  app.add_option("--spool-dir", options.spool_dir,
                 "Where captures wait for their client (RUNTIME_DIR/spool)")
      ->type_name("DIR");
  AddParsed(app, "--max-spool-size", options.max_spool_bytes, ParseSize,
            "The most that the spool holds (8GiB)")
      ->type_name("SIZE");
  AddParsed(app, "--spool-expiry", options.spool_expiry, ParseDuration,
            "How long a capture that nobody fetches is kept (1h)")
      ->type_name("TIME");
  AddParsed(app, "--buffer-budget", options.buffer_budget_bytes, ParseSize,
            "Shared memory for all processes together (256MiB)")
      ->type_name("SIZE");
  app.add_option("--host-root", options.host_root,
                 "Where the proc, sys and dev are that counters and faults are read from (/)")
      ->type_name("DIR")
      ->check(CLI::Validator(CLI::ExistingDirectory).description(""));
  CLI::Option* history =
      AddParsed(app, "--history", options.history.length, ParseHistory,
                "Always keep this much of every process's past, such as 5min (none)")
          ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)  // So it can override a unit's.
          ->type_name("TIME");
  AddParsed(app, "--history-size", options.history.max_bytes, ParseSize,
            "The most memory that it takes (256MiB)")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
      ->type_name("SIZE")
      ->needs(history);
  app.add_flag("--exit-with-stdin", flags.exit_with_stdin,
               "Stop when standard input closes, so as not to outlive a parent");
}

void AddNetworkOptions(CLI::App& app, DaemonFlags& flags) {
  app.option_defaults()->group("Network");
  AddParsed(app, "--listen", flags.listen, AddressWithPort(kDefaultPort),
            "Also serve clients over TCP (port 7431; 0 picks a free one)")
      ->type_name("HOST:PORT");
  AddParsed(app, "--peer-listen", flags.peer_listen, AddressWithPort(kDefaultPeerPort),
            "Answer other daemons' clock probes over UDP (port 7432)")
      ->type_name("HOST:PORT");
  AddParsed(app, "--tensorflow-listen", flags.tensorflow_listen,
            AddressWithPort(kDefaultTensorFlowPort),
            "Serve XProf's and TensorFlow's capture, by the rules of --listen (port 6009)")
      ->type_name("HOST:PORT");
  AddParsed(app, "--tensorflow-max-reply", flags.tensorflow_max_reply_bytes, ParseReplySize,
            "The largest profile that they can get (64MiB)")
      ->type_name("SIZE");
  AddParsed(app, "--metrics-listen", flags.metrics_listen, AddressWithPort(kDefaultMetricsPort),
            "Serve Prometheus metrics over HTTP; beyond loopback, totals to anyone (port 7433)")
      ->type_name("HOST:PORT");
  CLI::Option* relay = AddParsed(app, "--relay-to", flags.relay_networks, ParseNetworks,
                                 "Relay for `--via` to these networks, like 10.0.0.0/8,fd00::/64")
                           ->type_name("NETWORKS")
                           ->multi_option_policy(CLI::MultiOptionPolicy::Join);
  app.add_option("--relay-ports", flags.relay_ports, "Relay only to these ports (any)")
      ->type_name("PORTS")
      ->delimiter(',')
      ->check(CLI::Range(1, 65535).description(""))
      ->needs(relay);
}

void AddAccessOptions(CLI::App& app, DaemonFlags& flags) {
  app.option_defaults()->group("Who may connect");
  const auto add_file = [&app](const char* name, std::string& target, const char* help) {
    return app.add_option(name, target, help)->type_name("FILE");
  };
  add_file("--token-file", flags.token_file, "What TCP callers must show ($PLANETRACE_TOKEN)");
  CLI::Option* cert = add_file("--tls-cert", flags.tls_cert, "Serve TLS with this PEM chain");
  cert->needs(add_file("--tls-key", flags.tls_key, "Its private key")->needs(cert));
  add_file("--tls-client-ca", flags.tls_client_ca, "Admit only clients that this CA has signed")
      ->needs(cert);
  app.add_flag("--insecure", flags.insecure, "Serve anyone who can reach --listen");
  app.add_flag("--read-any-process", flags.read_any_process,
               "Let remote callers read processes with no agent, with this daemon's rights");
  CLI::Option* all_users = app.add_flag("--all-users", flags.all_users,
                                        "Serve all users of this machine, from /run/planetrace");
  app.add_flag("--sidecar", flags.sidecar,
               "In a pod: jobs of any user may join, and --insecure shows them all")
      ->excludes(all_users);
}

}  // namespace

std::variant<DaemonFlags, ExitCode> ParseDaemonFlags(int argc, char** argv) {
  DaemonFlags flags;
  CLI::App app("Lets `planetrace` capture the jobs on this host.", "planetraced");
  app.set_version_flag("--version", "planetraced " PLANETRACE_VERSION);
  app.footer(
      "Examples:\n"
      "  planetraced                                # for clients on this host\n"
      "  planetraced --listen 127.0.0.1:7431        # and through ssh -L or kubectl port-forward\n"
      "  planetraced --listen 0.0.0.0 --peer-listen 0.0.0.0 \\\n"
      "      --tls-cert host.pem --tls-key host.key --token-file token");
  AddHostOptions(app, flags);
  AddNetworkOptions(app, flags);
  AddAccessOptions(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    if (std::cout.flush()) return kExitComplete;
    std::cerr << "planetraced: " << ErrnoError("cannot write standard output").message() << "\n";
    return kExitFailed;
  } catch (const CLI::ParseError& error) {
    std::cerr << "planetraced: " << Printable(error.what()) << " (see planetraced --help)\n";
    return kExitUsage;
  }
  return flags;
}

}  // namespace planetrace
