#include "client/session/session_merger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/xplane/time_base.h"

namespace planetrace {
namespace {

// A host that gave no stream is known by its address.
std::string StreamKeyOf(const v1::Host& host) {
  const std::string& id = host.stream().capture_id();
  return id.empty() ? "address " + host.address() : "capture " + id;
}

// Hosts of different captures share no probes, only the wall clock that each capture ran by.
void WidenBoundsToWallClock(v1::Manifest& manifest) {
  for (v1::Host& host : *manifest.mutable_hosts()) {
    v1::HostClock& clock = *host.mutable_clock();
    if (clock.error_bound_ns() == kUnknownBound) continue;
    clock.set_error_bound_ns(clock.error_bound_ns() + clock.wall_error_bound_ns());
    clock.set_wall_error_bound_ns(0);
  }
}

}  // namespace

absl::Status SessionMerger::CheckDistance(const Session& other) const {
  // Sessions that overlap belong together however long they are, and a report can read any part.
  const bool overlaps =
      all_.origin_ns_ <= other.manifest_.stop_ns() && other.origin_ns_ <= all_.manifest_.stop_ns();
  const int64_t stop_ns = std::max(all_.manifest_.stop_ns(), other.manifest_.stop_ns());
  if (overlaps || stop_ns - std::min(all_.origin_ns_, other.origin_ns_) <= kTimelineNs) {
    return absl::OkStatus();
  }
  return absl::OutOfRangeError(absl::StrCat(other.name_, " was recorded over ",
                                            kTimelineNs / kDayNs, " days from ", all_.name_,
                                            ", more than one timeline holds"));
}

absl::Status SessionMerger::Add(Session other) {
  const bool is_first = all_.host_count() == 0;
  if (!is_first) RETURN_IF_ERROR(CheckDistance(other));
  // One input may have the ranks that another lacks.
  lacked_ranks_ |= TakeMissingRankWarnings(other.manifest_);
  const std::vector<std::string> warnings = other.TakeWarnings();
  warnings_.insert(warnings_.end(), warnings.begin(), warnings.end());
  names_.Reserve(other.manifest_);
  if (is_first) {
    all_ = std::move(other);
    for (int i = 0; i < all_.host_count(); ++i) Remember(i);
    return absl::OkStatus();
  }
  jobs_.KeepApart(other.manifest_);
  AddHosts(other);
  v1::Manifest& manifest = all_.manifest_;
  manifest.set_start_ns(std::min(manifest.start_ns(), other.manifest_.start_ns()));
  manifest.set_stop_ns(std::max(manifest.stop_ns(), other.manifest_.stop_ns()));
  manifest.set_history_until_ns(
      std::max(manifest.history_until_ns(), other.manifest_.history_until_ns()));
  all_.origin_ns_ = std::min(all_.origin_ns_, other.origin_ns_);
  for (TemporaryFolder& folder : other.scratch_) all_.KeepAlive(std::move(folder));
  return absl::OkStatus();
}

void SessionMerger::AddHosts(Session& other) {
  for (int i = 0; i < other.host_count(); ++i) {
    v1::Host& host = *other.manifest_.mutable_hosts(i);
    Session::HostStream& stream = other.streams_[i];
    const auto twin = index_by_stream_.find(StreamKeyOf(host));
    if (twin == index_by_stream_.end()) {
      has_several_captures_ = true;
      all_.stored_bytes_ += stream.chunk_bytes;
      *all_.manifest_.add_hosts() = std::move(host);
      all_.streams_.push_back(std::move(stream));
      Remember(all_.host_count() - 1);
      continue;
    }
    Session::HostStream& known = all_.streams_[twin->second];
    if (known.frames.size() >= stream.frames.size()) continue;
    host.set_name(all_.host(twin->second).name());
    jobs_.Add(host);
    all_.stored_bytes_ += stream.chunk_bytes - known.chunk_bytes;
    *all_.manifest_.mutable_hosts(twin->second) = std::move(host);
    known = std::move(stream);
  }
}

void SessionMerger::Remember(int index) {
  v1::Host& host = *all_.manifest_.mutable_hosts(index);
  index_by_stream_.try_emplace(StreamKeyOf(host), index);
  names_.MakeUnique(host);
  jobs_.Add(host);
}

Session SessionMerger::Finish() && {
  if (has_several_captures_) WidenBoundsToWallClock(all_.manifest_);
  for (const std::string& warning : warnings_) all_.Warn(warning);
  if (lacked_ranks_) {
    for (const std::string& warning : MissingRankWarnings(all_.manifest_)) all_.Warn(warning);
  }
  return std::move(all_);
}

}  // namespace planetrace
