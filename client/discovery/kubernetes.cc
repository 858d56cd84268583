#include "client/discovery/kubernetes.h"

#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "client/discovery/kubectl_proxy.h"
#include "client/discovery/pod_list.h"
#include "client/discovery/port_forward.h"
#include "client/discovery/subprocess.h"
#include "proto/base/pod.h"
#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kMaxPodListBytes = 512 << 20;  // kubectl prints about 25 KB for a pod.
constexpr size_t kMaxShortAnswerBytes = 8 << 10;
constexpr char kMaxKubectlsVariable[] = "PLANETRACE_MAX_KUBECTLS";

// A few pods get a `kubectl port-forward` each, which unlike `kubectl proxy` also works through an
// HTTP proxy. More pods than this share one process.
absl::StatusOr<size_t> MaxKubectls() {
  const std::string text = Environment(kMaxKubectlsVariable);
  size_t count = 8;
  if (text.empty() || absl::SimpleAtoi(text, &count)) return count;
  return absl::InvalidArgumentError(
      absl::StrCat(kMaxKubectlsVariable, " is '", text, "', which is not a number of pods"));
}

// Runs kubectl against one context.
class Kubectl {
 public:
  Kubectl(std::string context, absl::Duration timeout)
      : context_(std::move(context)), timeout_(timeout) {}

  // `filter` is a flag of `kubectl get`.
  absl::StatusOr<std::vector<Pod>> ListPods(const std::string& kube_namespace,
                                            const std::string& filter) const {
    ASSIGN_OR_RETURN(const CommandResult result,
                     RunCommand(Words(kube_namespace, {"get", "pods", filter, "-o", "json"}),
                                kMaxPodListBytes, timeout_));
    if (result.exit_code == 0) return ParsePodList(result.output);
    return absl::UnavailableError(result.exit_code == kCommandNotFound
                                      ? "reaching pods needs kubectl: install it, or add it to PATH"
                                      : "kubectl could not list the pods, for the reason above");
  }

  // Has the targets from now on share one process.
  void UseProxy() { proxy_ = NewKubectlProxy(Words("", {}), timeout_); }

  Target TargetFor(const Pod& pod) {
    Target target = TargetAt(pod, pod.port);
    if (target.pod.empty() || !pod.daemon_knows_pod) return target;
    for (const int port : SparePortsOf(target.pod)) {
      if (port != pod.port) target.spare_ports.push_back(TargetAt(pod, port));
    }
    return target;
  }

  // The token is empty if this user may not read the Secret. The daemon then asks for one.
  const std::string& TokenOf(const Pod& pod) {
    const auto [entry, is_new] = tokens_.try_emplace({pod.kube_namespace, pod.token_secret});
    if (!is_new) return entry->second;
    const std::string encoded = Ask(Words(pod.kube_namespace, {"get", "secret/" + pod.token_secret,
                                                               "-o", "jsonpath={.data.token}"}),
                                    timeout_)
                                    .value_or("");
    std::string text;
    if (absl::Base64Unescape(encoded, &text)) entry->second = CleanToken(text).value_or("");
    return entry->second;
  }

  // The output of a short command, or nothing if that fails. Only a hang is an error.
  static absl::StatusOr<std::string> Ask(const std::vector<std::string>& words,
                                         absl::Duration timeout) {
    const auto result = RunCommand(words, kMaxShortAnswerBytes, timeout, StandardError::kHidden);
    if (absl::IsDeadlineExceeded(result.status())) return result.status();
    if (!result.ok() || result->exit_code != 0) return "";
    return ValidUtf8(absl::StripAsciiWhitespace(result->output));
  }

 private:
  Target TargetAt(const Pod& pod, int port) {
    Target target{.address = absl::StrCat("k8s://", pod.kube_namespace, "/", pod.name, ":", port,
                                          context_.empty() ? "" : "@", context_),
                  .tls_name = pod.name,
                  .name = pod.host_name};
    if (!pod.problem.empty()) {
      target.tunnel = NewBlockedTunnel(pod.problem);
      return target;
    }
    const PortForwardPlan plan{.kubectl = Words(pod.kube_namespace, {}),
                               .kube_namespace = pod.kube_namespace,
                               .pod = pod.name,
                               .container = pod.container,
                               .port = port,
                               .timeout = timeout_};
    target.tunnel = proxy_ != nullptr ? NewProxiedForward(proxy_, plan) : NewPortForward(plan);
    if (!pod.token_secret.empty()) target.token = TokenOf(pod);
    if (pod.has_host_network) target.pod = absl::StrCat(pod.kube_namespace, "/", pod.name);
    if (pod.has_host_network && pod.daemon_knows_pod) target.proof_port = port;
    target.is_named_after_pod = pod.daemon_has_pod_name;
    return target;
  }

  std::vector<std::string> Words(const std::string& kube_namespace,
                                 std::initializer_list<std::string> arguments) const {
    std::vector<std::string> words = {"kubectl"};
    if (!context_.empty()) words.push_back("--context=" + context_);
    if (!kube_namespace.empty()) words.push_back("--namespace=" + kube_namespace);
    words.insert(words.end(), arguments);
    return words;
  }

  std::string context_;
  absl::Duration timeout_;
  std::map<std::pair<std::string, std::string>, std::string> tokens_;
  std::shared_ptr<KubectlProxy> proxy_;
};

// A pod as a session names it.
struct NamedPod {
  size_t index = 0;  // Of its address.
  Pod pod;
};

// Gets the current state of the pods of one namespace, with one call however many they are.
void LookUpAgain(const Kubectl& kubectl, std::vector<NamedPod>& named) {
  const Pod& first = named.front().pod;
  const absl::StatusOr<std::vector<Pod>> found = kubectl.ListPods(
      first.kube_namespace, named.size() == 1
                                ? "--field-selector=metadata.name=" + first.name
                                : "--field-selector=metadata.namespace=" + first.kube_namespace);
  std::map<std::string, const Pod*> by_name;
  if (found.ok()) {
    for (const Pod& pod : *found) by_name[pod.name] = &pod;
  }
  for (NamedPod& one : named) {
    const int port = one.pod.port;
    if (const auto now = by_name.find(one.pod.name); now != by_name.end()) {
      one.pod = *now->second;
    } else {
      one.pod.problem = found.ok() ? "the pod no longer exists" : MessageOf(found.status());
    }
    one.pod.port = port;
  }
}

}  // namespace

absl::StatusOr<std::vector<Target>> FindPods(const PodQuery& query, int default_port,
                                             absl::Duration timeout) {
  std::vector<Target> targets;
  if (query.selectors.empty()) {
    if (query.kube_namespace.empty() && query.context.empty()) return targets;
    return absl::InvalidArgumentError("--namespace and --context need --selector");
  }
  // The context is looked up once and then always named, since the user may switch to another
  // before a port-forward restarts or `fetch` runs.
  std::string context = query.context;
  if (context.empty()) {
    ASSIGN_OR_RETURN(context, Kubectl::Ask({"kubectl", "config", "current-context"}, timeout));
  }
  Kubectl kubectl(context, timeout);
  std::set<std::string> seen;
  std::vector<Pod> chosen;
  for (const std::string& selector : query.selectors) {
    if (absl::StripAsciiWhitespace(selector).empty()) {
      return absl::InvalidArgumentError("--selector is empty: give labels, like app=train");
    }
    ASSIGN_OR_RETURN(std::vector<Pod> pods,
                     kubectl.ListPods(query.kube_namespace, "--selector=" + selector));
    if (pods.empty()) {
      return absl::NotFoundError(absl::StrCat("no pod matches ", selector, " in ",
                                              query.kube_namespace.empty()
                                                  ? "the current namespace: name another with -n"
                                                  : "the namespace " + query.kube_namespace));
    }
    for (Pod& pod : pods) {
      if (pod.port == 0) pod.port = default_port;
      if (seen.insert(pod.name).second) chosen.push_back(std::move(pod));
    }
  }
  ASSIGN_OR_RETURN(const size_t max_kubectls, MaxKubectls());
  if (chosen.size() > max_kubectls) kubectl.UseProxy();
  targets.reserve(chosen.size());
  for (const Pod& pod : chosen) targets.push_back(kubectl.TargetFor(pod));
  return targets;
}

absl::StatusOr<std::vector<Target>> TargetsAt(const std::vector<std::string>& addresses,
                                              absl::Duration timeout) {
  const RE2 pod_address("k8s://([-a-z0-9]+)/([-.a-z0-9]+):([0-9]+)(?:@(.+))?");
  std::vector<Target> targets(addresses.size());
  std::map<std::string, std::map<std::string, std::vector<NamedPod>>> by_context_and_namespace;
  size_t pod_count = 0;
  for (size_t i = 0; i < addresses.size(); ++i) {
    targets[i].address = addresses[i];
    Pod pod;
    std::string context;
    if (RE2::FullMatch(addresses[i], pod_address, &pod.kube_namespace, &pod.name, &pod.port,
                       &context)) {
      by_context_and_namespace[context][pod.kube_namespace].push_back({i, pod});
      ++pod_count;
    }
  }
  for (auto& [context, by_namespace] : by_context_and_namespace) {
    Kubectl kubectl(context, timeout);
    ASSIGN_OR_RETURN(const size_t max_kubectls, MaxKubectls());
    if (pod_count > max_kubectls) kubectl.UseProxy();
    for (auto& [kube_namespace, named] : by_namespace) {
      LookUpAgain(kubectl, named);
      for (const NamedPod& one : named) targets[one.index] = kubectl.TargetFor(one.pod);
    }
  }
  return targets;
}

}  // namespace planetrace
