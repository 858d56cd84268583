#include "server/capture/past_part.h"

#include "absl/algorithm/container.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/xplane/frame.h"
#include "server/convert/slice.h"

namespace planetrace {
namespace {

// The frame cut to the window, and on the capture's clock.
absl::StatusOr<KeptFrame> FitFrame(KeptFrame frame, uint32_t process_id, Window window,
                                   int64_t shift_ns) {
  const bool is_inside =
      frame.extent.start_ns >= window.start_ns && frame.extent.end_ns <= window.stop_ns;
  if (is_inside && shift_ns == 0) return frame;
  ASSIGN_OR_RETURN(Chunk chunk, DecodeFrame(*frame.bytes));
  if (!is_inside) chunk = Slice{{}, window}.CopyFrom(chunk);
  for (Run& run : chunk.runs) run.line.timestamp_ns += shift_ns;
  const uint64_t events = frame.events == 0 ? 0 : chunk.RowCount();
  ASSIGN_OR_RETURN(const std::string bytes, EncodeFrame(chunk, process_id, events));
  return KeptFrame::Of(chunk, bytes, events);
}

}  // namespace

PastPart::PastPart(History& history, const v1::PrepareRequest& request, const ProcessFilter& filter,
                   int64_t now_ns, int64_t shift_ns, Store store)
    : history_(history),
      request_(request),
      filter_(filter),
      shift_ns_(shift_ns),
      store_(std::move(store)),
      reach_ns_(history.ReachNs([this](const RememberedProcess& one) { return IsWanted(one); },
                                absl::Nanoseconds(request.history_ns()))),
      reach_note_(ReachNote(now_ns)) {}

bool PastPart::IsWanted(const RememberedProcess& remembered) const {
  return filter_.Matches(remembered.process, remembered.host_pid, remembered.slurm_job);
}

bool PastPart::IsWanted(const KeptFrame& frame) const {
  if (frame.samples != 0) return !request_.options().no_samples();
  return frame.events != 0 || !request_.options().no_counters();
}

std::string PastPart::ReachNote(int64_t now_ns) const {
  const absl::Duration length = history_.options().length;
  if (absl::Nanoseconds(now_ns - reach_ns_) > length + absl::Seconds(1)) {
    return absl::StrCat("its history has only the last ", absl::FormatDuration(length),
                        " of each process: what is older than that is of processes that failed");
  }
  if (now_ns - reach_ns_ >= request_.history_ns()) return "";
  const std::string since = absl::FormatTime(
      "%Y-%m-%d %H:%M:%S UTC", absl::FromUnixNanos(reach_ns_ + shift_ns_), absl::UTCTimeZone());
  return absl::StrCat(
      "its history reaches back only ", FormatNanoseconds(static_cast<double>(now_ns - reach_ns_)),
      ", to ", since,
      reach_ns_ == history_.began_ns()
          ? ", when its daemon started"
          : absl::StrCat(": its daemon has --history ", absl::FormatDuration(length)));
}

void PastPart::Claim(uint32_t process_id, Window window) {
  Excerpt excerpt = history_.Read(process_id, window);
  const absl::MutexLock lock(&mutex_);
  shares_.try_emplace(process_id, Share{std::move(excerpt)});
}

bool PastPart::Advance(Window window, bool is_over) {
  if (!std::exchange(has_claimed_host_, true)) Claim(History::kHost, window);
  const bool must_wait = is_over && history_.AwaitsLastEvents();
  if (is_over && !must_wait) ClaimTheRest(window);
  StoreClaimed(window);
  return !must_wait;
}

void PastPart::ClaimTheRest(Window window) {
  for (RememberedProcess& remembered : history_.Processes()) {
    if (!IsWanted(remembered) || !window.Overlaps({remembered.since_ns, remembered.ended_ns})) {
      continue;
    }
    v1::Process& report = remembered.process;
    if (!request_.options().arguments()) report.set_command(remembered.short_command);
    const uint32_t id = report.id();
    Share share{history_.Read(id, window)};
    share.has_ended = remembered.has_ended();
    share.report = std::move(report);
    const absl::MutexLock lock(&mutex_);
    shares_.try_emplace(id, std::move(share));
  }
}

void PastPart::StoreFrame(uint32_t process_id, KeptFrame frame, Window window) {
  if (!window.Overlaps(frame.extent) || !IsWanted(frame)) return;
  const absl::StatusOr<KeptFrame> fitted = FitFrame(frame, process_id, window, shift_ns_);
  if (fitted.ok()) frame = *fitted;
  const absl::Status stored = fitted.ok() ? store_(*frame.bytes) : fitted.status();
  const absl::MutexLock lock(&mutex_);
  Share& share = shares_[process_id];
  if (stored.ok()) {
    share.events += frame.events;
    share.samples += frame.samples;
  } else {
    share.unspooled += frame.events;
    share.spool_error = MessageOf(stored);
  }
}

void PastPart::StoreClaimed(Window window) {
  std::vector<std::pair<uint32_t, std::vector<KeptFrame>>> claimed;
  {
    const absl::MutexLock lock(&mutex_);
    for (auto& [id, share] : shares_) {
      if (share.excerpt.frames.empty()) continue;
      claimed.emplace_back(id, std::exchange(share.excerpt.frames, {}));
    }
  }
  for (auto& [id, frames] : claimed) {
    for (KeptFrame& frame : frames) StoreFrame(id, std::move(frame), window);
  }
}

void PastPart::AddShare(const Share& share, v1::Process& process) {
  process.set_events(process.events() + share.events);
  process.set_samples(process.samples() + share.samples);
  process.set_dropped(process.dropped() + share.excerpt.dropped + share.unspooled);
  for (const std::string& loss : share.excerpt.losses) Degrade(process, kPartial, loss);
  if (share.excerpt.dropped != 0) {
    Degrade(process, kPartial,
            absl::StrCat(Plural(share.excerpt.dropped, "event"),
                         " dropped from the history, because the job wrote faster than the daemon "
                         "could read: give the daemon more CPU"));
  }
  if (!share.spool_error.empty()) {
    Degrade(process, kPartial, "some of its past is missing, because " + share.spool_error);
  }
}

void PastPart::AddTo(v1::Host& host) const {
  if (!reach_note_.empty()) AddNote(host, reach_note_);
  const absl::MutexLock lock(&mutex_);
  absl::flat_hash_map<uint32_t, v1::Process*> reports;
  for (v1::Process& process : *host.mutable_processes()) reports[process.id()] = &process;
  for (const auto& [id, share] : shares_) {
    if (share.report && !reports.contains(id)) {
      *(reports[id] = host.add_processes()) = *share.report;
    } else if (share.has_ended) {
      *reports[id] = *share.report;
    }
    if (reports.contains(id)) AddShare(share, *reports[id]);
  }
}

}  // namespace planetrace
