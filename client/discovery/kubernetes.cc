#include "client/discovery/kubernetes.h"

#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "client/discovery/pod_list.h"
#include "client/discovery/port_forward.h"
#include "client/discovery/subprocess.h"
#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kMaxPodListBytes = 128 << 20;
constexpr size_t kMaxPods = 1024;  // Each has a kubectl of its own.
constexpr size_t kMaxShortAnswerBytes = 8 << 10;

// For a pod that cannot be captured. It fails with the reason, which becomes that host's.
class BlockedTunnel final : public Tunnel {
 public:
  explicit BlockedTunnel(const std::string& why) : why_(absl::FailedPreconditionError(why)) {}
  absl::StatusOr<std::string> Open() override { return why_; }
  absl::Status last_error() const override { return why_; }
  bool is_private() const override { return false; }

 private:
  const absl::Status why_;
};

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

  Target TargetFor(const Pod& pod) {
    Target target{.address = absl::StrCat("k8s://", pod.kube_namespace, "/", pod.name, ":",
                                          pod.port, context_.empty() ? "" : "@", context_),
                  .name = pod.host_name};
    if (!pod.problem.empty()) {
      target.tunnel = std::make_shared<BlockedTunnel>(pod.problem);
      return target;
    }
    target.tunnel = NewPortForward(
        {Words(pod.kube_namespace, {}), pod.name, pod.container, pod.port, timeout_});
    if (!pod.token_secret.empty()) target.token = TokenOf(pod);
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
};

// Gets a pod's current state. `failure` is shared by all pods of a context, so that after one
// failure, such as Ctrl-C, kubectl is not run again for each of the others.
Pod LookUpAgain(const Kubectl& kubectl, Pod pod, absl::Status& failure) {
  const absl::StatusOr<std::vector<Pod>> found =
      failure.ok()
          ? kubectl.ListPods(pod.kube_namespace, "--field-selector=metadata.name=" + pod.name)
          : failure;
  failure = found.status();
  if (found.ok() && !found->empty()) return found->front();
  pod.problem = found.ok() ? "the pod no longer exists" : MessageOf(found.status());
  return pod;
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
      if (seen.insert(pod.name).second) targets.push_back(kubectl.TargetFor(pod));
    }
    if (targets.size() > kMaxPods) {
      return absl::OutOfRangeError(absl::StrCat(
          targets.size(), " pods match, and --selector takes at most 1,024: narrow it down"));
    }
  }
  return targets;
}

std::vector<Target> TargetsAt(const std::vector<std::string>& addresses, absl::Duration timeout) {
  const RE2 pod_address("k8s://([-a-z0-9]+)/([-.a-z0-9]+):([0-9]+)(?:@(.+))?");
  std::map<std::string, Kubectl> by_context;
  std::map<std::string, absl::Status> failures;
  std::vector<Target> targets;
  for (const std::string& address : addresses) {
    Pod named;
    std::string context;
    if (!RE2::FullMatch(address, pod_address, &named.kube_namespace, &named.name, &named.port,
                        &context)) {
      targets.push_back({address});
      continue;
    }
    Kubectl& kubectl = by_context.try_emplace(context, context, timeout).first->second;
    Pod pod = LookUpAgain(kubectl, named, failures[context]);
    pod.port = named.port;
    targets.push_back(kubectl.TargetFor(pod));
  }
  return targets;
}

}  // namespace planetrace
