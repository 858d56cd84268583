#include "client/tables/process_table.h"

#include "proto/analysis/line_role.h"

namespace planetrace::tables {

void ProcessTable::BeginProcess(HostSession& host, const ProcessOutline& process) {
  host_session_ = &host;
  outline_ = &process;
  const v1::Process& record = process.record();
  host_.Set(host.record().name());
  process_id_.Set(static_cast<int32_t>(record.id()));
  pid_.Set(record.id() == kWholeHost ? std::nullopt : std::optional(record.pid()));
  job_.Set(record.job());
  role_.Set(record.role());
  rank_.Set(IfKnown(record.rank()));
}

std::string DeviceOf(const Chunk& chunk) {
  const std::string& plane = chunk.plane_name;
  return analysis::IsDevicePlaneName(plane) ? plane.substr(plane.find(':') + 1) : "";
}

}  // namespace planetrace::tables
