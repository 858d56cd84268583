#include "server/convert/wide_record.h"

#include <cstring>

#include "proto/xplane/annotation.h"
#include "proto/xplane/vocabulary.h"
#include "server/stacks/record_parts.h"
#include "tracer/abi/records.h"

namespace planetrace {
namespace {

bool TakePadded(absl::string_view& rest, size_t size, absl::string_view& bytes) {
  if (rest.size() < abi::Padded(size)) return false;
  bytes = {rest.data(), size};
  rest.remove_prefix(abi::Padded(size));
  return true;
}

// XLA calls every program "XlaModule:" and every instruction "Thunk:", and puts their real names
// among the stats. An instruction's `name` is its op's path below the program's `prefix`.
absl::string_view NameOfXlaScope(absl::string_view name, std::vector<NamedStat>& stats) {
  absl::string_view path;
  for (NamedStat& stat : stats) {
    if (stat.key == "hlo_op") stat.key = stat::kHloInstruction;
    if (!stat.value.is_text() || stat.value.text.empty()) continue;
    if (stat.key == stat::kHloInstruction || stat.key == stat::kHloModule) name = stat.value.text;
    if (stat.key == "name") path = stat.value.text;
  }
  std::erase_if(stats, [](const NamedStat& stat) { return stat.key == "name"; });
  return path.empty() ? name : path;
}

}  // namespace

void WideRecord::SetName(absl::string_view text) {
  stats.clear();
  is_step = false;
  name = full_name = text;
  if (text.empty() || text.back() != '#') return;
  name = ParseAnnotation(text, stats);
  if (stats.size() > abi::kMaxArgs) {
    stats.clear();
    name = text;
  }
  if (name == "Thunk:" || name == "XlaModule:") name = NameOfXlaScope(name, stats);
  bool is_root = false;
  for (const NamedStat& stat : stats) {
    is_step = is_step || (stat.key == stat::kStepNumber && stat.value.kind == StatKind::kInt64);
    is_root = is_root || stat.key == stat::kIsRoot;
  }
  // "train#step_num=3#" is how a job that has only NVTX marks a step.
  if (is_step && !is_root) stats.push_back({stat::kIsRoot, StatValue::Int(1)});
}

bool WideRecord::Parse(absl::string_view record, NameTable& names) {
  abi::WideBody body{};
  record.remove_prefix(sizeof(abi::RecordHead));
  if (!TakePart(record, body) || body.arg_count > abi::kMaxArgs) return false;
  id = body.id;
  level = body.name_is_id >> abi::kWideLevelShift;
  absl::string_view text;
  if ((body.name_is_id & 1) != 0) {
    const std::optional<absl::string_view> found = names.Find(body.name);
    if (!found) return false;
    text = *found;
  } else if (!TakePadded(record, body.name, text)) {
    return false;
  }
  SetName(text);

  for (uint16_t i = 0; i < body.arg_count; ++i) {
    abi::ArgHead arg{};
    if (!TakePart(record, arg) || !TakePadded(record, size_t{arg.key_size} + arg.text_size, text)) {
      return false;
    }
    const absl::string_view key(text.data(), arg.key_size);
    switch (arg.type) {
      case abi::ArgType::kInt:
        stats.push_back({key, {StatKind::kInt64, arg.bits}});
        break;
      case abi::ArgType::kUint:
        stats.push_back({key, {StatKind::kUint64, arg.bits}});
        break;
      case abi::ArgType::kDouble:
        stats.push_back({key, {StatKind::kDouble, arg.bits}});
        break;
      case abi::ArgType::kText:
        stats.push_back({key, StatValue::Text(text.substr(arg.key_size))});
        break;
      case abi::ArgType::kStep:
        is_step = true;
        stats.push_back({stat::kStepNumber, {StatKind::kInt64, arg.bits}});
        stats.push_back({stat::kIsRoot, StatValue::Int(1)});
        break;
      case abi::ArgType::kFlowOut:
        stats.push_back({stat::kProducerType, StatValue::Int(kGenericFlow)});
        stats.push_back({stat::kProducerId, StatValue::Uint(arg.bits)});
        break;
      case abi::ArgType::kFlowIn:
        stats.push_back({stat::kConsumerType, StatValue::Int(kGenericFlow)});
        stats.push_back({stat::kConsumerId, StatValue::Uint(arg.bits)});
        break;
      default:  // A newer agent's.
        break;
    }
  }
  return record.empty();
}

}  // namespace planetrace
