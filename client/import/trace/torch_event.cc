#include "client/import/trace/torch_event.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/import/trace/torch_collective.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

absl::string_view Unbracket(absl::string_view list) {
  return absl::StripSuffix(absl::StripPrefix(list, "["), "]");
}

// Takes the first of the items of a compact JSON array, whose strings hold no brackets or commas.
absl::string_view TakeItem(absl::string_view& items) {
  size_t size = 0;
  for (int depth = 0; size < items.size() && (items[size] != ',' || depth != 0); ++size) {
    depth += items[size] == '[' ? 1 : items[size] == ']' ? -1 : 0;
  }
  const absl::string_view item = items.substr(0, size);
  items.remove_prefix(std::min(size + 1, items.size()));
  return item;
}

// "(float[2,3];Scalar[])".
void AppendShapeText(absl::string_view types, absl::string_view dims, std::string& text) {
  types = Unbracket(types);
  dims = Unbracket(dims);
  text += '(';
  while (!dims.empty()) {
    const absl::string_view type =
        absl::StripSuffix(absl::StripPrefix(TakeItem(types), "\""), "\"");
    const absl::string_view sizes = TakeItem(dims);
    text.append(type.data(), type.size()).append(sizes.data(), sizes.size());
    if (!dims.empty()) text += ';';
  }
  text += ')';
}

// "train.py:12 f" for "train.py(12): f".
void RespellCallSite(std::string& frame) {
  for (size_t close = frame.rfind("): "); close != std::string::npos && close > 0;
       close = frame.rfind("): ", close - 1)) {
    size_t digits = close;
    while (digits > 0 && absl::ascii_isdigit(frame[digits - 1])) --digits;
    const size_t number = digits > 0 && frame[digits - 1] == '-' ? digits - 1 : digits;
    if (digits == close || number == 0 || frame[number - 1] != '(') continue;
    frame[number - 1] = ':';
    frame.erase(close, 2);
    return;
  }
}

// "<built-in method f of T object>" for the same with " at 0x7f00" before its end.
void RemoveAddress(std::string& method) {
  constexpr absl::string_view kLead = " at 0x";
  const size_t lead = method.rfind(kLead.data());
  if (lead == std::string::npos) return;
  const size_t end = method.find_first_not_of("0123456789abcdef", lead + kLead.size());
  if (end == method.size() - 1 && end > lead + kLead.size() && method.back() == '>') {
    method.erase(lead, end - lead);
  }
}

// Where Kineto left a Windows path unescaped, "nn\functional.py" still parses, with a form feed.
std::string WithBackslashesRestored(absl::string_view frame) {
  return absl::StrReplaceAll(
      frame, {{"\b", "\\b"}, {"\f", "\\f"}, {"\n", "\\n"}, {"\r", "\\r"}, {"\t", "\\t"}});
}

}  // namespace

void TorchEvent::Translate(const JsonRecord& record, std::optional<int64_t> pid) {
  args_ = record.args;
  name_ = record.fields.Text("name");
  kind_ = LineKind::kScopes;
  device_.reset();
  stream_.reset();
  stats_.clear();
  consumed_.clear();
  texts_in_use_ = 0;
  category_ = CategoryOfTraceEvent(record);
  Rename("correlation", stat::kCorrelationId);
  switch (category_) {
    case TraceCategory::kOp:
      TranslateOperator();
      break;
    case TraceCategory::kPython:
      TranslatePythonCall();
      break;
    case TraceCategory::kApi:
      kind_ = LineKind::kCudaApi;
      break;
    case TraceCategory::kKernel:
      MoveToDevice(LineKind::kStream, pid);
      TranslateKernel();
      break;
    case TraceCategory::kCopy:
      MoveToDevice(LineKind::kStream, pid);
      TranslateCopy();
      break;
    case TraceCategory::kMemset:
      MoveToDevice(LineKind::kStream, pid);
      TranslateMemset();
      break;
    case TraceCategory::kWait:
      // A wait for an event belongs to no device, and has the number -1.
      kind_ = LineKind::kRanges;
      if (IsDeviceNumber(args_.Integer("device").value_or(0))) MoveToDevice(LineKind::kWaits, pid);
      break;
    case TraceCategory::kDeviceRange:
      MoveToDevice(LineKind::kRanges, pid);
      break;
    case TraceCategory::kLegacyDeviceOp:
      MoveToDevice(LineKind::kStream, record.fields.Integer("tid"));
      stats_.push_back({stat::kTfOp, StatValue::Text(name_)});
      break;
    case TraceCategory::kOverhead:
      kind_ = LineKind::kOverhead;
      break;
    case TraceCategory::kRange:
      kind_ = LineKind::kRanges;
      break;
    case TraceCategory::kMemory:
      kind_ = LineKind::kMemory;
      break;
    case TraceCategory::kCollective:
      kind_ = LineKind::kNccl;
      break;
    case TraceCategory::kAllocation:
      TranslateAllocation();
      break;
    case TraceCategory::kDistributedCollective:
      kind_ = LineKind::kCollectives;
      break;
    case TraceCategory::kPhase:
      kind_ = LineKind::kPhases;
      break;
    case TraceCategory::kFault:
      kind_ = LineKind::kFaults;
      break;
    case TraceCategory::kPause:
      kind_ = LineKind::kPauses;
      break;
    case TraceCategory::kStackSample:
    case TraceCategory::kProfilerMark:
    case TraceCategory::kUnknown:
      break;
  }
  for (const JsonField& arg : args_) {
    if (std::find(consumed_.begin(), consumed_.end(), arg.key) != consumed_.end()) continue;
    stats_.push_back({arg.key, arg.ToStat()});
  }
}

std::string& TorchEvent::NewText() {
  if (texts_in_use_ == texts_.size()) texts_.emplace_back();
  std::string& text = texts_[texts_in_use_++];
  text.clear();
  return text;
}

// Kineto makes a device's number its pid. Other writers give it any pid, and have one device.
void TorchEvent::MoveToDevice(LineKind kind, std::optional<int64_t> pid) {
  kind_ = kind;
  device_ = args_.Integer("device").value_or(pid && IsDeviceNumber(*pid) ? *pid : 0);
  stream_ = args_.Integer("stream");
  if (!stream_) stream_ = args_.Integer("stream_id");
  Consume("device");
  Consume("stream");
  if (const auto id = Consume("context", ""); !id.empty()) {
    AddText(stat::kContextId, absl::StrCat("$$", id));
  }
  if (args_.Integer("graph id").value_or(0) != 0) {
    Rename("graph id", stat::kGraphId);
    Rename("graph node id", stat::kGraphNodeId);
  }
}

absl::string_view TorchEvent::Consume(absl::string_view key, absl::string_view absent) {
  consumed_.push_back(key);
  const absl::string_view text = args_.Text(key);
  return text.empty() ? absent : text;
}

void TorchEvent::Rename(absl::string_view key, absl::string_view to) {
  const std::optional<int64_t> value = args_.Integer(key);
  if (!value) return;
  consumed_.push_back(key);
  AddInt(to, *value);
}

void TorchEvent::TranslateOperator() {
  kind_ = LineKind::kTorch;
  absl::string_view number = name_;
  if (int64_t step = 0;
      absl::ConsumePrefix(&number, "ProfilerStep#") && absl::SimpleAtoi(number, &step)) {
    kind_ = LineKind::kSteps;
    AddInt(stat::kIsRoot, 1);
    AddInt(stat::kStepNumber, step);
    consumed_.insert(consumed_.end(), {stat::kIsRoot, stat::kStepNumber});
  }
  if (args_.Integer(stat::kIsRoot) == 1 && args_.Integer(stat::kStepNumber))
    kind_ = LineKind::kSteps;
  if (args_.Integer("Sequence number").value_or(-1) >= 0) {
    Rename("Sequence number", stat::kSequenceNumber);
    // Forward ops have it too, as 0.
    if (Consume("Fwd thread id") != "0") Rename("Fwd thread id", stat::kForwardThread);
  }
  absl::string_view dims = args_.Text("Input Dims");
  if (dims.empty()) dims = args_.Text("Input dims");  // Before PyTorch 1.9.
  if (dims.size() > 2 && args_.Text(stat::kTensorShapes).empty()) {
    std::string& shape = NewText();
    AppendShapeText(args_.Text("Input type"), dims, shape);
    stats_.push_back({stat::kTensorShapes, StatValue::Text(shape)});
  }
}

void TorchEvent::TranslatePythonCall() {
  kind_ = LineKind::kPython;
  std::string& name = NewText().assign(name_.data(), name_.size());
  if (std::any_of(name.begin(), name.end(), [](char c) { return c >= '\b' && c <= '\r'; }) &&
      absl::StrContains(name, ".py(")) {
    name = WithBackslashesRestored(name);
  }
  if (absl::StartsWith(name, "<built-in ")) {
    RemoveAddress(name);  // Without it, a method has the same name on every rank.
  } else {
    RespellCallSite(name);
  }
  name_ = name;
}

// As XProf's memory profile reads them.
void TorchEvent::TranslateAllocation() {
  kind_ = LineKind::kMemory;
  const int64_t bytes = std::max(args_.Integer("Bytes").value_or(0), -INT64_MAX);
  Consume("Bytes");
  name_ = bytes < 0 ? "MemoryDeallocation" : "MemoryAllocation";
  const absl::string_view device = Consume("Device Id");
  AddText("allocator_name", Consume("Device Type") == "0" ? "cpu" : absl::StrCat("GPU_", device));
  AddInt("requested_bytes", std::abs(bytes));
  AddInt("allocation_bytes", std::abs(bytes));
  Rename("Total Allocated", "bytes_allocated");
  Rename("Addr", "addr");
}

void TorchEvent::AddDetails(absl::string_view key, absl::string_view text) {
  // A trace that planetrace exported has the originals.
  if (args_.Text(key).empty()) AddText(key, text);
}

void TorchEvent::TranslateKernel() {
  // Kineto records only the sum of static and dynamic shared memory.
  AddDetails(stat::kKernelDetails,
             absl::StrCat("regs:", Consume("registers per thread"),
                          " static_shared:", Consume("shared memory"),
                          " dynamic_shared:0 grid:", Unbracket(Consume("grid", "0,0,0")),
                          " block:", Unbracket(Consume("block", "0,0,0")),
                          " occ_pct:", Consume("est. achieved occupancy %")));
  if (!args_.Text(kCollectiveNameArgument).empty()) {
    TranslateCollective();
  } else if (absl::StartsWith(name_, "hcom_") || absl::StartsWith(name_, "hccl::")) {
    // Ascend and MTIA. A name such as "hcom_allReduce__909_4_1" ends in numbers of its own.
    AddDetails(stat::kCollective, name_.substr(0, name_.find("__")));
  }
}

void TorchEvent::TranslateCollective() {
  consumed_.insert(consumed_.end(), {kCollectiveNameArgument, "Seq", "Group size", "Rank"});
  AddCollectiveStats(
      [&](absl::string_view key) -> std::optional<StatValue> {
        for (const JsonField& arg : args_) {
          if (arg.key == key) return arg.ToStat();
        }
        return std::nullopt;
      },
      stats_);
}

// From "Memcpy HtoD (Pageable -> Device)".
void TorchEvent::TranslateCopy() {
  static const LazyRE2 kCopy = {R"(Memcpy (\w)to(\w)(?: \(([\w ]+) -> ([\w ]+)\))?)"};
  std::string from;
  std::string to;
  std::string source;
  std::string destination;
  // PyTorch's own CUPTI monitor names every copy "Memcpy", and has the rest as arguments.
  if (name_ == "Memcpy" && !args_.Text("copy kind").empty()) {
    name_ = Keep(absl::StrCat("Memcpy ", args_.Text("copy kind"), " (", args_.Text("src kind"),
                              " -> ", args_.Text("dst kind"), ")"));
  }
  if (RE2::PartialMatch({name_.data(), name_.size()}, *kCopy, &from, &to, &source, &destination)) {
    name_ = from == "P" ? "MemcpyP2P" : Keep(absl::StrCat("Memcpy", from, "To", to));
  }
  const auto kind = [](const std::string& words) {
    return words.empty() ? "unknown"
                         : absl::StrJoin(absl::StrSplit(absl::AsciiStrToLower(words), ' '), "_");
  };
  AddDetails(stat::kMemcpyDetails,
             absl::StrCat("kind_src:", kind(source), " kind_dst:", kind(destination), " size:",
                          Consume("bytes", args_.Integer("size") ? args_.Text("size") : "0"),
                          " dest:", args_.Integer("toDevice").value_or(*device_), " async:0"));
}

// From "Memset (Device)".
void TorchEvent::TranslateMemset() {
  const std::vector<absl::string_view> words = absl::StrSplit(name_, absl::ByAnyChar("()"));
  AddDetails(stat::kMemsetDetails,
             absl::StrCat("kind:", words.size() > 1 ? absl::AsciiStrToLower(words[1]) : "unknown",
                          " num_bytes:", Consume("bytes"), " async:0"));
  if (absl::StartsWith(name_, "Memset")) name_ = "Memset";
}

std::vector<NamedStat> DeviceStatsOf(const JsonFields& properties) {
  const absl::string_view name = properties.Text("name");
  std::vector<NamedStat> stats = {{stat::kGpuName, StatValue::Text(name)}};
  // ROCm can leave the name empty. Only CUDA and ROCm give a compute capability.
  if (absl::StrContains(name, "AMD") || properties.Integer("warpSize") == 64) {
    stats.push_back({stat::kDeviceVendor, StatValue::Text("AMD")});
  } else if (absl::StrContains(name, "NVIDIA") || properties.Integer("computeMajor")) {
    stats.push_back({stat::kDeviceVendor, StatValue::Text("Nvidia")});
  }
  if (const auto bytes = properties.Integer("totalGlobalMem")) {
    stats.push_back({stat::kMemorySize, StatValue::Uint(*bytes)});
  }
  for (const auto& [key, to] : {std::pair{"numSms", stat::kCoreCount},
                                {"computeMajor", stat::kComputeMajor},
                                {"computeMinor", stat::kComputeMinor}}) {
    if (const auto value = properties.Integer(key)) stats.push_back({to, StatValue::Int(*value)});
  }
  return stats;
}

}  // namespace planetrace
