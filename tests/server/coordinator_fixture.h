#pragma once

#include <gmock/gmock.h>

#include <deque>

#include "proto/xplane/frame.h"
#include "server/capture/coordinator.h"
#include "tests/server/row_texts.h"
#include "tests/server/scripted_agent.h"

namespace planetrace {

// A whole daemon but for its transport, with scripted jobs, in simulated time.
class CoordinatorTest : public testing::Test {
 protected:
  explicit CoordinatorTest(HistoryOptions history = {}) : history_(history) { Restart(); }

  void Restart() {
    coordinator_.reset();
    coordinator_ = *Coordinator::Create({.host_name = "gpu01",
                                         .runtime_dir = folder_.path(),
                                         .spool_dir = folder_.path() / "spool",
                                         .max_spool_bytes = 256 << 10,
                                         .history = history_,
                                         .clock = &simulation_,
                                         .scheduler = &simulation_});
  }

  ScriptedAgent& StartJob(ScriptedAgent::Options options = {}) {
    options.id = jobs_.size() + 1;
    ScriptedAgent& job = jobs_.emplace_back(simulation_, options);
    job.on_event = [coordinator = coordinator_.get()](const auto& agent, Agent::Event event) {
      coordinator->OnAgentEvent(agent, event);
    };
    job.SayHello();
    Pass(0);
    return job;
  }

  absl::StatusOr<std::string> Prepare(v1::PrepareRequest request = {}, const Caller& caller = {}) {
    request.mutable_options()->set_no_counters(true);
    request.mutable_options()->set_buffer_bytes(abi::kMinBufferBytes);
    const auto response = coordinator_->Prepare(caller, request, [] { return false; });
    if (!response.ok()) return response.status();
    return response->capture_id();
  }
  // Returns the id of a capture whose window has just opened.
  std::string Begin(const v1::PrepareRequest& request = {}, const Caller& caller = {}) {
    std::string id = Prepare(request, caller).value();
    EXPECT_TRUE(Find(id)->Start(0, 0).ok());
    return id;
  }
  std::shared_ptr<Capture> Find(const std::string& id) {
    return coordinator_->Find({}, id).value();
  }
  v1::Host End(const std::string& id) {
    Find(id)->Stop(0);
    Pass(1);
    EXPECT_TRUE(Find(id)->Report().finished());
    return Find(id)->Report().host();
  }
  void Release(const std::string& id, std::optional<uint64_t> before_offset = std::nullopt) {
    v1::ReleaseRequest request;
    request.set_capture_id(id);
    if (before_offset) request.set_before_offset(*before_offset);
    EXPECT_TRUE(coordinator_->Release({}, request).ok());
  }

  // With times in milliseconds from the start of its window.
  std::vector<std::string> RowsOf(const std::string& id) {
    File file = *File::Scratch(folder_.path());
    EXPECT_TRUE(file.Append(*Find(id)->Read(0, 1 << 20, absl::ZeroDuration())).ok());
    std::vector<std::string> rows;
    const FrameIndex index = *IndexFrames(file);
    for (const FrameLocation& frame : index.frames) {
      AppendRowTexts(*ReadChunk(file, frame), Find(id)->Report().start_ns(), kNsPerMs, rows);
    }
    return rows;
  }

  void Pass(int64_t ms) { simulation_.RunFor(absl::Milliseconds(ms)); }
  void Mark(ScriptedAgent& job, const std::string& name) {
    Pass(10);
    job.Write(abi::RecordType::kInstant, name);
    Pass(10);
  }
  bool HasSign() const { return std::filesystem::exists(folder_.path() / abi::kCaptureSignName); }

  HistoryOptions history_;
  const TemporaryFolder folder_ = *TemporaryFolder::Create();
  Simulation simulation_;
  std::deque<ScriptedAgent> jobs_;
  std::unique_ptr<Coordinator> coordinator_;
};

}  // namespace planetrace
