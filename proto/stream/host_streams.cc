#include "proto/stream/host_streams.h"

#include <algorithm>
#include <set>

#include "absl/synchronization/mutex.h"
#include "proto/base/outcome.h"
#include "proto/base/text.h"
#include "proto/clock/common_clock.h"

namespace planetrace {

HostStreams HostStreams::OfHost(const v1::Host& host, int64_t start_ns, int64_t stop_ns,
                                const std::filesystem::path& path,
                                std::vector<FrameLocation> frames) {
  HostStreams streams;
  streams.manifest_.set_start_ns(streams.origin_ns_ = start_ns);
  streams.manifest_.set_stop_ns(stop_ns);
  streams.SetFrames(std::move(frames), *streams.manifest_.add_hosts() = host,
                    streams.streams_.emplace_back(HostStream{path}));
  return streams;
}

void HostStreams::SetFrames(std::vector<FrameLocation> frames, v1::Host& host, HostStream& stream) {
  std::set<uint32_t> known = {0};
  for (const v1::Process& process : host.processes()) known.insert(process.id());
  for (FrameLocation& frame : frames) {
    if (known.insert(frame.header.process_id()).second) {
      v1::Process& process = *host.add_processes();
      process.set_id(frame.header.process_id());
      process.set_rank(kNoRank);
      Degrade(process, kPartial, "it joined after the last report that reached the client");
    }
    if (frame.header.rows() > 0) {
      // A frame's range has a nanosecond of slack, which only rounded drift needs.
      const int64_t slack_ns = host.clock().drift_ppb() == 0 ? 1 : 0;
      origin_ns_ =
          std::min(origin_ns_, ToCommonNs(host.clock(), frame.header.start_ns()) + slack_ns);
    }
    if (frame.header.is_summary()) {
      stream.summary = std::move(frame);
    } else {
      stream.chunk_bytes += frame.chunk_size;
      stream.frames.push_back(std::move(frame));
    }
  }
  stored_bytes_ += stream.chunk_bytes;
}

uint64_t HostStreams::CountRead(uint64_t bytes) {
  if (bytes == 0 && *bytes_read_ >= stored_bytes_) *bytes_read_ = 0;
  return *bytes_read_ += bytes;
}

void HostStreams::Warn(const std::string& text) {
  const std::string warning = ValidUtf8(text);  // It may hold a file's name.
  static absl::Mutex mutex(absl::kConstInit);   // As a member it could not be moved.
  const absl::MutexLock lock(&mutex);
  if (warned_.insert(warning).second) manifest_.add_warnings(warning);
}

std::vector<std::string> HostStreams::TakeWarnings() {
  std::vector<std::string> warnings(manifest_.warnings().begin(), manifest_.warnings().end());
  manifest_.clear_warnings();
  warned_.clear();
  return warnings;
}

void HostStreams::SortWarningsFrom(int first) {
  std::sort(manifest_.mutable_warnings()->begin() + first, manifest_.mutable_warnings()->end());
}

absl::Duration HostStreams::Length() const {
  int64_t end_ns = manifest_.stop_ns();
  for (int i = 0; i < host_count(); ++i) {
    const auto take_in = [&](const FrameLocation& frame) {
      if (frame.header.rows() == 0) return;
      end_ns = std::max(end_ns, ToCommonNs(host(i).clock(), frame.header.end_ns()));
    };
    std::ranges::for_each(streams_[i].frames, take_in);
    if (streams_[i].summary) take_in(*streams_[i].summary);
  }
  return absl::Nanoseconds(end_ns) - absl::Nanoseconds(origin_ns_);
}

}  // namespace planetrace
