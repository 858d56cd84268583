#include "proto/analysis/names.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/analysis/stable_names.h"
#include "proto/xplane/op_name.h"
#include "re2/re2.h"

namespace planetrace::analysis {
namespace {

const LazyRE2 kCollectiveName = {
    R"((?i)(?:.*[ .])?(?:mpi_|nccl)?)"
    R"((?:all[_-]?(?:reduce|gather|to[_-]?all)|reduce[_-]?scatter|barrier)(?:\.\d+)?)"};
const LazyRE2 kPointToPoint = {"(?i)send|recv"};
const LazyRE2 kAllToAllScope = {"(?i)all[_-]?(?:to|2)[_-]?all"};
const LazyRE2 kGenericKernel = {R"(^(?:void )?[nr]ccl\w*(?:Generic|_main_kernel))"};
const LazyRE2 kFrame = {R"((?s)(.+?):(\d{1,9}) (.*))"};
const LazyRE2 kNumberedStep = {R"((?i)[a-z_ ]*(?:step|iter|iteration)[ _#:=-]*(\d{1,18}))"};
const LazyRE2 kHloNumbers = {R"((\.\d+|\.clone)+$)"};

}  // namespace

Names::Names() {
  traits_.reserve(kMaxNames);
  // kNoName is left out of `ids_`, so that an event whose name is empty still gets an id.
  texts_.emplace_back();
  traits_.push_back({.is_known = true});
  labels_.push_back(kNoName);
  Intern("(other names)");
}

NameId Names::Intern(absl::string_view text) {
  if (const auto found = ids_.find(text); found != ids_.end()) return found->second;
  if (texts_.size() == kMaxNames || bytes_ > kMaxBytes) {
    overflowed_ = true;
    return kOtherNames;
  }
  bytes_ += text.size();
  traits_.emplace_back();
  labels_.push_back(kNoName);
  const auto id = static_cast<NameId>(texts_.size());
  ids_.emplace(texts_.emplace_back(text), id);
  return id;
}

std::vector<NameId> Names::Merge(const Names& other) {
  std::vector<NameId> ids(other.texts_.size(), kNoName);
  for (NameId id = kNoName + 1; id < ids.size(); ++id) ids[id] = Intern(other[id]);
  for (const NameId label : other.labels_) {
    if (label != kNoName) ids[label] = LabelOf(ids[label]);
  }
  overflowed_ = overflowed_ || other.overflowed_;
  return ids;
}

std::vector<NameId> Names::Split(absl::string_view path) {
  std::vector<NameId> parts;
  for (const absl::string_view part : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    parts.push_back(Intern(part));
  }
  return parts;
}

NameId Names::FindLabel(NameId id) {
  const std::string text = WithoutAddresses(texts_[id]);
  NameId label = text == texts_[id] ? id : Intern(text);
  if (std::string stable = WithoutTemporaryNames(text); stable != text) {
    label = labels_by_stable_name_.try_emplace(std::move(stable), label).first->second;
  }
  return labels_[id] = label;
}

const NameTraits& Names::Interpret(NameId id) {
  const std::string& text = texts_[id];
  NameTraits& traits = traits_[id] = {.label = LabelOf(id), .is_known = true};
  traits.is_backend_collective = absl::StartsWith(text, "gloo:") || absl::StartsWith(text, "mpi:");
  traits.is_named_like_collective = RE2::FullMatch(text, *kCollectiveName);
  traits.issues_collective = absl::StartsWith(text, "c10d::");
  traits.is_imported_frame = absl::StartsWith(text, "$");
  traits.launches_graph = absl::StrContains(text, "GraphLaunch");
  traits.is_point_to_point = IsPointToPoint(text);
  traits.numbers_step = StepNumberIn(text).has_value();
  traits.is_generic_kernel = RE2::PartialMatch(text, *kGenericKernel);
  if (RE2::PartialMatch(text, *kAllToAllScope)) {
    traits.collective = Intern(kAllToAll);
  } else if (absl::StartsWith(text, "nccl:") && text != "nccl:coalesced") {
    traits.collective = id;
  }
  if (absl::StartsWith(text, kProfilerStepPrefix)) traits.label = Intern("ProfilerStep");

  const OpName op = ParseOpName(text);
  traits.loads_batch = absl::StartsWith(text, "enumerate(DataLoader)") ||
                       text == "IteratorGetNext" || op.type == "IteratorGetNext";
  if (traits.is_backend_collective || absl::StartsWith(text, "nccl:")) {
    traits.op_type = id;
  } else if (op.kind == OpKind::kTensorFlow || op.kind == OpKind::kJax) {
    traits.op_type = Intern(op.type);
    const absl::string_view forward = ForwardOpOfGradient(op.name);
    if (!forward.empty()) {
      traits.path = Split(absl::StrCat(forward, " (gradient)"));
    } else if (absl::StrContains(op.name, '/')) {
      traits.path = Split(op.name);
    }
  } else if (op.kind != OpKind::kUnknown) {
    traits.op_type = Intern(op.DisplayName());
    if (op.kind == OpKind::kPyTorch) traits.label = traits.op_type;
  }
  traits.is_loader_op = texts_[traits.op_type] == "IteratorGetNext";
  return traits;
}

DeviceWorkKind Names::DeviceWorkKindOf(NameId id) {
  const auto [entry, is_new] = device_work_kinds_.try_emplace(id);
  if (is_new) entry->second = KindOfDeviceEvent(texts_[id]);
  return entry->second;
}

NameId Names::HloTypeOf(NameId hlo_op) {
  NameId& type = hlo_types_[hlo_op];
  if (type == kNoName) {
    std::string text = texts_[hlo_op];
    RE2::Replace(&text, *kHloNumbers, "");
    type = Intern(text);
  }
  return type;
}

const std::vector<NameId>& Names::PartsOf(NameId id) {
  const auto [entry, is_new] = parts_.try_emplace(id);
  if (is_new) entry->second = Split(texts_[id]);
  return entry->second;
}

bool IsPointToPoint(const std::string& name) { return RE2::PartialMatch(name, *kPointToPoint); }

std::optional<int64_t> StepNumberIn(const std::string& name) {
  int64_t number = 0;
  return RE2::FullMatch(name, *kNumberedStep, &number) ? std::optional(number) : std::nullopt;
}

FrameName ParseFrameName(const std::string& name) {
  FrameName frame;
  if (RE2::FullMatch(name, *kFrame, &frame.file, &frame.line, &frame.function)) return frame;
  return {.function = name};
}

std::string ShortFrameName(const std::string& name) {
  const FrameName frame = ParseFrameName(name);
  if (frame.file.empty()) return name;
  const std::filesystem::path path(frame.file);
  const std::filesystem::path file =
      path.stem() == "__init__" ? path.parent_path().filename() / path.filename() : path.filename();
  // Other samplers do not give the line at which a function begins.
  if (frame.line == 0) return absl::StrCat(file.string(), " ", frame.function);
  return absl::StrCat(file.string(), ":", frame.line, " ", frame.function);
}

}  // namespace planetrace::analysis
