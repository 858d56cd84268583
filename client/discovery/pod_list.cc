#include "client/discovery/pod_list.h"

#include <rapidjson/document.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/address.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

// The names that deploy/kubernetes gives to the daemon's container and port, and to its token.
constexpr char kSidecarName[] = "planetrace";
constexpr char kTokenVolume[] = "planetrace-token";

// A JSON value in which whatever is absent, or of another type, reads as empty.
class KubeObject {
 public:
  explicit KubeObject(const rapidjson::Value* value = nullptr) : value_(value) {}

  // `path` is like "status.phase".
  KubeObject At(absl::string_view path) const {
    const rapidjson::Value* value = value_;
    for (const absl::string_view key : absl::StrSplit(path, '.')) {
      if (value == nullptr || !value->IsObject()) return KubeObject();
      const auto member = value->FindMember(std::string(key).c_str());
      value = member == value->MemberEnd() ? nullptr : &member->value;
    }
    return KubeObject(value);
  }

  explicit operator bool() const { return value_ != nullptr; }
  int Number() const { return *this && value_->IsInt() ? value_->GetInt() : 0; }

  bool IsTrue() const { return *this && value_->IsTrue(); }
  std::string Text() const {
    return *this && value_->IsString() ? ValidUtf8(value_->GetString()) : "";
  }
  std::string Text(absl::string_view path) const { return At(path).Text(); }

  // The elements of the arrays at `paths`, one array after the other.
  std::vector<KubeObject> Elements(std::initializer_list<const char*> paths) const {
    std::vector<KubeObject> elements;
    for (const char* path : paths) {
      const KubeObject array = At(path);
      if (!array || !array.value_->IsArray()) continue;
      for (const auto& element : array.value_->GetArray()) elements.emplace_back(&element);
    }
    return elements;
  }

 private:
  const rapidjson::Value* value_;
};

KubeObject FirstWith(const std::vector<KubeObject>& objects, absl::string_view key,
                     absl::string_view value) {
  const auto found = std::find_if(objects.begin(), objects.end(),
                                  [&](const KubeObject& one) { return one.Text(key) == value; });
  return found == objects.end() ? KubeObject() : *found;
}

// " (reason: message)", as far as `state` has them.
std::string Cause(const KubeObject& state) {
  std::vector<std::string> parts = {state.Text("reason"), state.Text("message")};
  std::erase(parts, "");
  return parts.empty() ? "" : absl::StrCat(" (", absl::StrJoin(parts, ": "), ")");
}

std::vector<KubeObject> ContainerStatuses(const KubeObject& pod) {
  return pod.Elements({"status.initContainerStatuses", "status.containerStatuses"});
}

std::string WhyPending(const KubeObject& pod) {
  const KubeObject placed = FirstWith(pod.Elements({"status.conditions"}), "type", "PodScheduled");
  if (placed.Text("status") == "False") return Cause(placed);
  for (const KubeObject& status : ContainerStatuses(pod)) {
    if (const KubeObject waiting = status.At("state.waiting")) return Cause(waiting);
  }
  return "";
}

std::string ProblemOf(const KubeObject& pod, const std::string& container) {
  const std::string phase = pod.Text("status.phase");
  if (phase == "Succeeded" || phase == "Failed") {
    return absl::StrCat("the pod has ended as ", phase, Cause(pod.At("status")));
  }
  if (container.empty()) {
    return "the pod has no planetrace sidecar: create it with the label planetrace=enabled, where "
           "the admission policy is installed (docs/kubernetes.md lists the pods that it spares), "
           "or give the name `planetrace` to the container port of its own planetraced";
  }
  if (phase == "Pending") return "the pod is pending" + WhyPending(pod);
  const KubeObject state = FirstWith(ContainerStatuses(pod), "name", container).At("state");
  for (const char* idle : {"waiting", "terminated"}) {
    if (!state.At(idle)) continue;
    return absl::StrCat("the pod's container ", container, " is not running",
                        Cause(state.At(idle)));
  }
  return "";
}

// The value of a flag among the container's words, or nothing.
std::string FlagOf(const KubeObject& container, const std::string& flag) {
  const std::vector<KubeObject> words = container.Elements({"command", "args"});
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i].Text();
    if (word == flag && i + 1 < words.size()) return words[i + 1].Text();
    if (absl::StartsWith(word, flag + "=")) return word.substr(flag.size() + 1);
  }
  return "";
}

// Whether `value` is "$(NAME)" for a variable that holds the pod's name.
bool IsPodName(const KubeObject& container, const std::string& value) {
  const KubeObject variable =
      FirstWith(container.Elements({"env"}), "valueFrom.fieldRef.fieldPath", "metadata.name");
  return variable && value == absl::StrCat("$(", variable.Text("name"), ")");
}

Pod DescribePod(const KubeObject& object) {
  Pod pod{.name = object.Text("metadata.name"),
          .kube_namespace = object.Text("metadata.namespace"),
          .has_host_network = object.At("spec.hostNetwork").IsTrue()};
  const bool is_per_node(
      FirstWith(object.Elements({"metadata.ownerReferences"}), "kind", "DaemonSet"));
  if (is_per_node) pod.host_name = object.Text("spec.nodeName");
  if (pod.host_name.empty()) pod.host_name = pod.name;

  const auto containers = object.Elements({"spec.initContainers", "spec.containers"});
  KubeObject daemon = FirstWith(containers, "name", kSidecarName);
  // The sidecar declares no port: on the node's network, that would keep a second pod off the node.
  if (const auto listen = ParseAddress(FlagOf(daemon, "--listen"), 0); listen.ok()) {
    pod.port = listen->port;
  }
  for (const KubeObject& container : containers) {
    if (const KubeObject port = FirstWith(container.Elements({"ports"}), "name", kSidecarName)) {
      daemon = container;
      pod.port = port.At("containerPort").Number();
    }
  }
  pod.container = daemon.Text("name");
  pod.daemon_knows_pod = !FlagOf(daemon, "--pod").empty();
  pod.daemon_has_pod_name = IsPodName(daemon, FlagOf(daemon, "--name"));
  pod.token_secret =
      FirstWith(object.Elements({"spec.volumes"}), "name", kTokenVolume).Text("secret.secretName");
  pod.problem = ProblemOf(object, pod.container);
  return pod;
}

}  // namespace

absl::StatusOr<std::vector<Pod>> ParsePodList(const std::string& json) {
  rapidjson::Document document;
  document.Parse<rapidjson::kParseIterativeFlag>(json.c_str());
  const KubeObject list(&document);
  if (document.HasParseError() || !list.At("items")) {
    return absl::DataLossError("kubectl did not answer with a list of pods in JSON");
  }
  std::vector<Pod> pods;
  for (const KubeObject& item : list.Elements({"items"})) pods.push_back(DescribePod(item));
  return pods;
}

}  // namespace planetrace
