#include "tests/fleet/options.h"

#include <CLI/CLI.hpp>

#include "proto/base/status.h"
#include "proto/base/units.h"
#include "tests/bench/scoreboard/simulator/labels.h"

namespace planetrace::fleet {
namespace {

void AddTime(CLI::App& app, const std::string& name, absl::Duration& target,
             const std::string& help) {
  const auto parse = [&target, name](const std::string& text) {
    const absl::StatusOr<absl::Duration> parsed =
        text == "0" ? absl::ZeroDuration() : ParseDuration(text);
    if (!parsed.ok()) throw CLI::ValidationError(name, MessageOf(parsed.status()));
    target = *parsed;
  };
  app.add_option_function<std::string>(name, parse, help)->type_name("TIME");
}

void AddHosts(CLI::App& app, const std::string& name, std::set<int>& target,
              const std::string& help) {
  app.add_option(name, target, help)->delimiter(',')->type_name("HOSTS");
}

void AddJobOptions(CLI::App& app, Options& options) {
  app.add_option("--hosts", options.hosts, "How many, of 8 ranks each (4)")
      ->check(CLI::Range(1, 4000));
  app.add_option("--seed", options.seed, "Of the job's noise and the hosts' clocks (1)");
  CLI::Option* drawn =
      app.add_flag("--drawn", options.is_drawn,
                   "Run the scoreboard's job of that seed, with its layout, steps and faults");
  const auto faults = simulator::FaultsByName();
  app.add_option_function<std::string>(
         "--fault",
         [&options, faults](const std::string& name) { options.fault = faults.at(name); },
         "What is wrong with the job (nothing)")
      ->check(CLI::IsMember(faults))
      ->excludes(drawn);
  app.add_option("--rank", options.rank, "The rank at fault (one of the first stage)");
  app.add_option("--fault-size", options.fault_size, "The share by which it slows what it strikes");
  app.add_flag("--gloo", options.uses_gloo, "The ranks have no GPUs")->excludes(drawn);
  app.add_option("--layers", options.layers, "Of each stage; each adds 16 kernels to a step (2)")
      ->check(CLI::Range(1, 100))
      ->excludes(drawn);
  AddTime(app, "--step", options.step, "About how long a healthy step takes (1s)");
  AddTime(app, "--history", options.history, "What the daemons keep; 0 for none (5min)");
  AddTime(app, "--future", options.future, "The longest window that a capture can have (30s)");
  AddHosts(app, "--without-history", options.without_history, "These keep none");
}

void AddNetworkOptions(CLI::App& app, Options& options) {
  app.add_option("--port", options.port, "Of every host (a free one)")->check(CLI::Range(0, 65535));
  app.add_flag("--peer-listen", options.has_peer_clocks, "Hosts probe each other's clocks");
  app.add_flag("--relay", options.relays, "Each host relays to the others");
  AddTime(app, "--skew", options.skew, "Each clock is ahead or behind by up to this");
  app.add_option("--drift", options.drift_ppm, "Each clock is fast or slow by up to so many ppm");
  AddTime(app, "--delay", options.delay, "Added to each round trip of a client");
  AddHosts(app, "--delayed", options.delayed, "Only these have the delay");
  AddHosts(app, "--refuse", options.refusing, "These refuse connections");
  AddHosts(app, "--hang", options.silent, "These take connections, and never answer");
  AddHosts(app, "--die", options.dying, "These die 1 s into their first window that records");
  AddHosts(app, "--freeze", options.freezing, "These fall silent at that moment");
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options;
  CLI::App app("Serves many simulated hosts on loopback, until its standard input ends.");
  app.footer(
      "Once it is ready, it prints the hosts and the truth about the job as a line of JSON.\n"
      "It answers each line of input with a line of JSON that has its totals so far.\n"
      "HOSTS is a list of numbers, such as 2,5 for gpu0002 and gpu0005.");
  AddJobOptions(app, options);
  AddNetworkOptions(app, options);
  CLI11_PARSE(app, argc, argv);
  return options;
}

}  // namespace planetrace::fleet
