#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "client/transport/host_link.h"
#include "proto/base/contract.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/frame.h"
#include "tests/client/capture/simulated_time.h"

namespace planetrace {

// A daemon with one process. A test sets how it behaves, and reads what it was asked.
struct ScriptedHost {
  std::string name = "node";
  int64_t clock_offset_ns = 0;
  double clock_drift = 0;
  bool answers_peers = false;
  absl::Status prepare_status;
  absl::Status start_status;
  absl::Status peer_status;
  absl::Status read_status;
  bool is_reachable = true;
  int damaged_pieces = 0;  // This many of the next pieces arrive with a wrong checksum.
  bool never_finishes = false;
  absl::Status summary_status;  // A summary is the spool itself, unless this fails it.
  bool never_summarizes = false;
  int64_t silent_until_ns = 0;  // Until then it answers no ListProcesses, Prepare or ping.
  absl::Duration attach_time;   // How long those two calls take once they are heard.
  std::optional<absl::Duration> history_reach;
  std::string spool;
  uint64_t events = 0;

  int64_t prepared_at_ns = 0;
  int client_probes = 0;
  int64_t last_probe_ns = 0;
  int64_t start_ns = 0;  // The window, on this host's clock.
  int64_t stop_ns = 0;
  std::vector<uint64_t> read_offsets;
  uint64_t acknowledged_bytes = 0;
  bool is_released = false;

  int64_t ClockAt(int64_t true_ns) const {
    const auto elapsed_ns = static_cast<double>(true_ns - SimulatedTime::kEpochNs);
    return true_ns + clock_offset_ns + std::llround(clock_drift * elapsed_ns);
  }

  // Spools a frame with one event.
  void Record(const std::string& event_name = "event") {
    ChunkBuilder builder("/host:CPU");
    builder.Add(builder.RunOf({.id = 1}), 1000, 1000, event_name);
    spool += *EncodeFrame(builder.Finish(), /*process_id=*/1, /*events=*/1);
    ++events;
  }
};

class ScriptedLink final : public HostLink {
 public:
  static constexpr absl::Duration kOneWay = absl::Microseconds(50);

  // `reference` is the host whose clock ProbePeer reads.
  ScriptedLink(ScriptedHost& host, SimulatedTime& time, const ScriptedHost* reference = nullptr)
      : host_(host), time_(time), reference_(reference) {}

  Reply<v1::ListProcessesResponse> ListProcesses(const v1::ListProcessesRequest&,
                                                 Timeout timeout) override {
    CO_RETURN_IF_ERROR(co_await Ping(timeout));
    co_await Sleep(host_.attach_time);
    v1::ListProcessesResponse response;
    response.set_daemon_id(host_.name);
    *response.mutable_host() = Describe();
    response.mutable_history()->add_progress()->set_process_id(1);
    co_return response;
  }

  Reply<v1::PrepareResponse> Prepare(const v1::PrepareRequest&, Timeout timeout) override {
    CO_RETURN_IF_ERROR(co_await Ping(timeout));
    co_await Sleep(host_.attach_time);
    if (!host_.is_reachable) co_return Unreachable();
    if (!host_.prepare_status.ok()) co_return host_.prepare_status;
    host_.prepared_at_ns = time_.NowNs();
    v1::PrepareResponse response;
    response.set_capture_id("capture");
    *response.mutable_host() = Describe();
    if (host_.history_reach)
      response.set_history_reach_ns(absl::ToInt64Nanoseconds(*host_.history_reach));
    if (host_.answers_peers) response.mutable_peer()->add_addresses("127.0.0.1:7432");
    co_return response;
  }

  Reply<std::vector<v1::ClockSample>> ProbeClock(const std::string&, int, Timeout) override {
    if (!host_.is_reachable) co_return Unreachable();
    ++host_.client_probes;
    host_.last_probe_ns = time_.NowNs();
    const ScriptedHost client;
    const v1::ClockSample trip = co_await Trip(client, host_, kOneWay);
    co_return std::vector(1, trip);
  }

  Reply<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest&, Timeout) override {
    if (!host_.peer_status.ok()) co_return host_.peer_status;
    v1::ProbePeerResponse response;
    const v1::ClockSample trip = co_await Trip(host_, *reference_, kOneWay / 10);
    *response.add_samples() = trip;
    co_return response;
  }

  Task<absl::Status> Start(const v1::StartRequest& request, Timeout) override {
    if (!host_.is_reachable) co_return Unreachable();
    if (!host_.start_status.ok()) co_return host_.start_status;
    host_.start_ns = request.start_ns();
    host_.stop_ns = request.stop_ns();
    co_return absl::OkStatus();
  }

  Task<absl::Status> Stop(const v1::StopRequest& request, Timeout) override {
    if (!host_.is_reachable) co_return Unreachable();
    host_.stop_ns = request.stop_ns() != 0 ? request.stop_ns() : host_.ClockAt(time_.NowNs());
    co_return absl::OkStatus();
  }

  Task<absl::Status> Read(const v1::ReadRequest& request, Timeout,
                          const Receiver& receive) override {
    host_.read_offsets.push_back(request.offset());
    for (uint64_t offset = request.offset();;) {
      if (!host_.is_reachable) co_return Unreachable();
      if (!host_.read_status.ok()) co_return host_.read_status;
      if (request.has_summary() && !host_.summary_status.ok()) co_return host_.summary_status;
      const bool is_withheld = request.has_summary() && host_.never_summarizes;
      v1::ReadResponse response;
      response.set_offset(offset);
      if (!is_withheld) response.set_data(host_.spool.substr(offset));
      const bool is_damaged = !response.data().empty() && host_.damaged_pieces-- > 0;
      response.set_crc32(Crc32(response.data()) + (is_damaged ? 1 : 0));
      v1::CaptureReport& report = *response.mutable_report();
      *report.mutable_host() = Describe();
      report.set_spool_bytes(offset += response.data().size());
      report.set_is_summary(request.has_summary());
      report.set_finished(!is_withheld && !host_.never_finishes && host_.stop_ns != 0 &&
                          host_.ClockAt(time_.NowNs()) >= host_.stop_ns);
      const absl::Status status = receive(response);
      if (!status.ok() || report.finished()) co_return status;
      co_await Sleep(absl::Milliseconds(100));
    }
  }

  Task<absl::Status> Release(const v1::ReleaseRequest& request, Timeout) override {
    if (!host_.is_reachable) co_return Unreachable();
    if (request.has_before_offset()) {
      host_.acknowledged_bytes = request.before_offset();
    } else {
      host_.is_released = true;
    }
    co_return absl::OkStatus();
  }

  Task<absl::Status> Ping(Timeout timeout) override {
    const int64_t deadline_ns = time_.NsAfter(timeout);
    const int cancellations = cancellations_;
    while (time_.NowNs() < host_.silent_until_ns) {
      if (cancellations_ != cancellations) co_return absl::UnavailableError("cut off");
      if (time_.NowNs() >= deadline_ns) co_return absl::UnavailableError("no answer");
      co_await Sleep(absl::Milliseconds(10));
    }
    co_return absl::OkStatus();
  }

  void CancelCalls() override { ++cancellations_; }

 private:
  static absl::Status Unreachable() { return absl::UnavailableError("the link is down"); }

  Task<v1::ClockSample> Trip(const ScriptedHost& from, const ScriptedHost& to,
                             absl::Duration one_way) {
    v1::ClockSample sample;
    sample.set_sent_ns(from.ClockAt(time_.NowNs()));
    co_await Sleep(one_way);
    sample.set_remote_ns(to.ClockAt(time_.NowNs()));
    co_await Sleep(one_way);
    sample.set_received_ns(from.ClockAt(time_.NowNs()));
    co_return sample;
  }

  v1::Host Describe() const {
    v1::Host host;
    host.set_name(host_.name);
    host.set_status(kComplete);
    v1::Process& process = *host.add_processes();
    process.set_id(1);
    process.set_pid(41);
    process.set_rank(kNoRank);
    process.set_status(kComplete);
    process.set_events(host_.events);
    return host;
  }

  ScriptedHost& host_;
  SimulatedTime& time_;
  const ScriptedHost* reference_;
  int cancellations_ = 0;
};

}  // namespace planetrace
