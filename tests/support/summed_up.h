// A stored session as `why` would have got it from daemons that send summaries.
#pragma once

#include <fcntl.h>

#include "client/commands/evidence.h"
#include "client/session/manifest.h"
#include "client/session/session.h"
#include "proto/clock/common_clock.h"
#include "proto/summary/summarize.h"
#include "proto/xplane/framing.h"

namespace planetrace {

class SummedUp {
 public:
  // `whole` must outlive it.
  SummedUp(const Session& whole, uint32_t max_kept) : whole_(whole), manifest_(whole.manifest()) {
    for (int i = 0; i < whole.host_count(); ++i) {
      v1::Host& host = *manifest_.mutable_hosts(i);
      if (whole.stream(i).path.empty()) continue;
      const auto on_host = [&](int64_t ns) { return ns == 0 ? 0 : ToHostNs(host.clock(), ns); };
      // A daemon knows only its own clock.
      v1::Host own = host;
      own.clear_clock();
      HostStreams spool =
          HostStreams::OfHost(own, on_host(manifest_.start_ns()), on_host(manifest_.stop_ns()),
                              whole.stream(i).path, whole.stream(i).frames);
      v1::SummaryOptions& options = *host.mutable_stream()->mutable_summary();
      options.set_max_kept(max_kept);
      options.set_history_until_ns(on_host(whole.HistoryUntilNs(i)));
      host.mutable_stream()->set_file(SessionFolder::StreamName(i));
      Replace(i, *Summarize(spool, options, [] { return false; }));
      summary_bytes_ += host.stream().bytes();
    }
    Save();
  }

  const std::filesystem::path& folder() const { return folder_.path(); }
  uint64_t summary_bytes() const { return summary_bytes_; }
  size_t processes_in_detail() const { return processes_in_detail_; }

  std::string StreamOf(int host) const { return *ReadFile(PathOf(host), SIZE_MAX >> 1); }
  // Call Save afterwards.
  void Replace(int host, const std::string& stream) {
    File::Open(PathOf(host), O_WRONLY | O_CREAT | O_TRUNC)->Append(stream).IgnoreError();
    manifest_.mutable_hosts(host)->mutable_stream()->set_bytes(stream.size());
  }
  void Save() { SessionFolder::Reopen(folder()).Save(manifest_).IgnoreError(); }

  absl::StatusOr<Judged> Judge(report::Format format = report::Format::kJson) {
    absl::StatusOr<Judged> judged = JudgeSession(folder(), "job", format);
    if (!judged.ok()) return judged;
    return JudgeWithDetail(folder(), manifest_, *std::move(judged), format,
                           [this](const ProcessesByHost& chosen) {
                             for (const auto& [host, ids] : chosen) AddDetail(host, ids);
                             Save();
                             return std::vector<std::string>();
                           });
  }

 private:
  std::filesystem::path PathOf(int host) const {
    return folder() / SessionFolder::StreamName(host);
  }

  void AddDetail(int host, const std::vector<uint32_t>& ids) {
    const File from = *File::Open(whole_.stream(host).path, O_RDONLY);
    std::string stream = StreamOf(host);
    for (const uint32_t id : ids) {
      for (const FrameLocation& frame : whole_.stream(host).frames) {
        if (frame.header.process_id() != id) continue;
        stream += *from.ReadAt(StartOfFrame(frame), EndOfFrame(frame) - StartOfFrame(frame));
      }
      manifest_.mutable_hosts(host)->mutable_stream()->mutable_summary()->add_detail(id);
    }
    Replace(host, stream);
    processes_in_detail_ += ids.size();
  }

  const Session& whole_;
  TemporaryFolder folder_ = *TemporaryFolder::Create();
  v1::Manifest manifest_;
  uint64_t summary_bytes_ = 0;
  size_t processes_in_detail_ = 0;
};

}  // namespace planetrace
