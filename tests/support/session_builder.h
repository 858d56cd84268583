#pragma once

#include <fcntl.h>

#include <deque>

#include "client/session/manifest.h"
#include "client/session/session.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/sample.h"

namespace planetrace {

// Writes a session by hand, in a folder that goes with the builder.
class SessionBuilder {
 public:
  static constexpr int64_t kStartNs = 1'700'000'000'000'000'000;

  SessionBuilder() : scratch_(*TemporaryFolder::Create()), folder_(*SessionFolder::Create(path())) {
    manifest_.set_start_ns(kStartNs);
    manifest_.set_stop_ns(kStartNs + 1'000'000'000);
  }

  v1::Host& AddHost(const std::string& name) {
    v1::Host& host = *manifest_.add_hosts();
    host.set_name(name);
    host.set_status(kComplete);
    host.mutable_stream()->set_file(SessionFolder::StreamName(files_.size()));
    host.mutable_stream()->set_capture_id(RandomId());
    files_.push_back(*File::Open(path() / host.stream().file(), O_WRONLY | O_CREAT));
    return host;
  }

  // These add to the last host, and to its last process.
  v1::Process& AddProcess(int pid, int rank = kNoRank) {
    v1::Process& process = *LastHost().add_processes();
    process.set_id(LastHost().processes_size());
    process.set_pid(pid);
    process.set_rank(rank);
    process.set_status(kComplete);
    return process;
  }
  void AddChunk(const Chunk& chunk) {
    v1::Process& process = *LastHost().mutable_processes()->rbegin();
    const size_t events = HoldsSamples(chunk) ? 0 : chunk.RowCount();
    process.set_events(process.events() + events);
    if (HoldsSamples(chunk)) process.set_samples(process.samples() + CountSamples(chunk));
    files_.back().Append(*EncodeFrame(chunk, process.id(), events)).IgnoreError();
    LastHost().mutable_stream()->set_bytes(files_.back().size());
  }

  Session Open() {
    folder_.Finish(manifest_).IgnoreError();
    return *Session::Open(path());
  }

  std::filesystem::path path() const { return scratch_.path() / "session"; }
  std::filesystem::path scratch() const { return scratch_.path(); }
  v1::Manifest& manifest() { return manifest_; }

 private:
  v1::Host& LastHost() { return *manifest_.mutable_hosts()->rbegin(); }

  TemporaryFolder scratch_;
  SessionFolder folder_;
  v1::Manifest manifest_;
  std::deque<File> files_;
};

}  // namespace planetrace
