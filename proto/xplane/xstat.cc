#include "proto/xplane/xstat.h"

#include "proto/base/text.h"

namespace planetrace {

void SetStatValue(const StatValue& value, int64_t ref_id, tensorflow::profiler::XStat& stat) {
  switch (value.kind) {
    case StatKind::kDouble:
      return stat.set_double_value(value.AsDouble());
    case StatKind::kUint64:
      return stat.set_uint64_value(value.bits);
    case StatKind::kInt64:
      return stat.set_int64_value(value.AsInt());
    case StatKind::kString:
      return stat.set_str_value(ValidUtf8(value.text));
    case StatKind::kBytes:
      return stat.set_bytes_value(std::string(value.text));
    case StatKind::kRef:
      return stat.set_ref_value(ref_id);
    default:
      return;
  }
}

}  // namespace planetrace
