#include "client/scan/endings.h"

#include "absl/strings/str_cat.h"
#include "client/session/session.h"
#include "proto/base/exit_text.h"
#include "proto/clock/common_clock.h"
#include "proto/stream/event_stream.h"
#include "proto/xplane/faults.h"

namespace planetrace::report {
namespace {

constexpr int64_t kFaultsBeforeFailurePs = 60'000'000'000'000;
// A fault has the time at which the daemon read it, up to a sampling period after it happened.
constexpr int64_t kFaultsAfterFailurePs = 1'500'000'000'000;
constexpr size_t kMaxFaultsOfAFailure = 5;

// Empty for what a healthy machine has too.
std::string FaultText(const Event& event) {
  const auto text_of = [&](absl::string_view key) {
    return std::string(event.FindStat(key).value_or(StatValue()).text);
  };
  const std::string reason = text_of(fault::kReason);
  if (reason == fault::kPowerCap || reason == fault::kClockSetting || reason == fault::kSyncBoost ||
      event.name() == fault::kUnwatched) {
    return "";
  }
  const std::optional<StatValue> xid = event.FindStat(fault::kXidNumber);
  const bool is_in_use = event.FindStat(fault::kGpuInUse).value_or(StatValue::Int(1)).AsInt() != 0;
  return absl::StrCat(event.name(), xid ? absl::StrCat(" ", xid->AsInt()) : "",
                      reason.empty() ? "" : " (" + reason + ")", " on ", text_of(fault::kSource),
                      is_in_use ? "" : ", which the job is not known to use");
}

// A fault that repeats keeps its latest time. Of too many, the oldest goes.
void AddFaultBefore(const std::string& text, int64_t time_ps, Ending& ending) {
  auto& faults = ending.faults_before;
  std::erase_if(faults, [&](const Ending::Fault& one) { return one.text == text; });
  if (faults.size() == kMaxFaultsOfAFailure) faults.erase(faults.begin());
  faults.push_back({text, time_ps});
}

}  // namespace

void NoteEnding(const Session& session, int host_index, const v1::Process& record,
                const Profile& profile, const Interval& selected, ProcessProfile& process) {
  if (!record.has_exit()) return;
  const v1::Exit& exit = record.exit();
  // A damaged session may hold any number.
  const int64_t host_ns = std::clamp<int64_t>(
      exit.exception_time_ns() != 0 ? exit.exception_time_ns() : exit.time_ns(), 0, INT64_MAX / 2);
  const absl::Duration since_start =
      absl::Nanoseconds(ToCommonNs(session.host(host_index).clock(), host_ns)) -
      absl::Nanoseconds(session.origin_ns()) - absl::Nanoseconds(profile.skipped_ns);
  const int64_t time_ps =
      std::clamp(absl::ToInt64Nanoseconds(since_start), -kTimelineNs, kTimelineNs) * 1000;
  // A process may have raised before the capture began, and still hang in its shutdown.
  if (time_ps > selected.end_ps || (selected.start_ps > 0 && time_ps < selected.start_ps)) return;
  process.ending = std::make_shared<Ending>(Ending{.record = record, .time_ps = time_ps});
}

void NoteFaultsBeforeFailures(Session& session, int host_index, int host, Profile& profile) {
  std::vector<Ending*> failures;
  for (const ProcessProfile& process : profile.processes) {
    if (process.host == host && process.ending && HasFailed(process.ending->record)) {
      failures.push_back(process.ending.get());
    }
  }
  if (failures.empty()) return;
  EventStream stream(session, host_index, 0, profile.skipped_ns);
  while (const Event* event = stream.Next()) {
    if (event->track->line.kind != LineKind::kFaults) continue;
    const std::string text = FaultText(*event);
    for (Ending* failure : failures) {
      if (!text.empty() && event->end_ps() >= failure->time_ps - kFaultsBeforeFailurePs &&
          event->start_ps <= failure->time_ps + kFaultsAfterFailurePs) {
        AddFaultBefore(text, event->start_ps, *failure);
      }
    }
  }
}

}  // namespace planetrace::report
