// One process's recording, with a scripted agent and subscribers that keep their rows.
#pragma once

#include <gmock/gmock.h>

#include <deque>
#include <set>

#include "proto/xplane/chunk_codec.h"
#include "server/recording/recording.h"
#include "tests/server/row_texts.h"
#include "tests/server/scripted_agent.h"

namespace planetrace {

// Keeps its rows as texts, with times in milliseconds from `origin_ns`.
struct Listener : Subscriber {
  Window window() const override { return asked; }
  absl::Status Take(SharedChunk& shared) override {
    EXPECT_NE(stage, Stage::kFinished);
    if (!refusal.ok()) return refusal;
    // As a client would read it, so that times which a chunk cannot hold would show.
    const Chunk chunk = DecodeChunk(EncodeChunk(shared.chunk()).value()).value();
    AppendRowTexts(chunk, origin_ns, kNsPerMs, rows);
    for (const EventType& type : chunk.types) tables.insert(type.name);
    tables.insert(chunk.strings.begin(), chunk.strings.end());
    for (const Run& run : chunk.runs) line_name = run.line.name;
    return absl::OkStatus();
  }
  void OnProgress(Stage now, v1::Process report) override {
    EXPECT_NE(std::exchange(stage, now), Stage::kFinished);
    process = std::move(report);
  }

  int64_t origin_ns = 0;
  Window asked;
  absl::Status refusal;
  Stage stage = Stage::kPreparing;
  v1::Process process;
  std::vector<std::string> rows;
  std::set<std::string> tables;
  std::string line_name;
};

class RecordingTest : public testing::Test {
 protected:
  RecordingTest() { Connect({}); }

  void Connect(const ScriptedAgent::Options& options) {
    recording_.reset();
    job_ = std::make_unique<ScriptedAgent>(simulation_, options);
    recording_ = std::make_unique<Recording>(context_, job_->agent);
    job_->on_event = [this](const auto& /*agent*/, Agent::Event event) {
      event == Agent::Event::kHello ? recording_->AnswerHello([] {}) : recording_->Wake();
    };
    job_->SayHello();
  }

  Listener& Subscribe(int64_t start_ms, int64_t stop_ms, Selection selection = {.level = 2}) {
    Listener& listener = listeners_.emplace_back();
    listener.origin_ns = origin_ns_;
    listener.asked = {origin_ns_ + start_ms * kNsPerMs, origin_ns_ + stop_ms * kNsPerMs};
    recording_->Subscribe(
        {.subscriber = &listener, .selection = selection, .asked_bytes = abi::kMinBufferBytes});
    recording_->Wake();
    simulation_.RunFor(absl::ZeroDuration());
    return listener;
  }

  // Runs up to that time, and returns the job.
  ScriptedAgent& At(int64_t ms) {
    simulation_.RunFor(absl::Nanoseconds(origin_ns_ + ms * kNsPerMs - simulation_.WallNs()));
    return *job_;
  }

  void Launch(int64_t ms, uint32_t correlation, const std::string& kernel) {
    const uint64_t start = At(ms).ticks();
    const uint64_t end = At(ms + 2).ticks();
    job_->Write(GpuRecordOf(
        abi::RecordType::kApiCall,
        abi::ApiCall{
            .end_ns = end, .correlation = correlation, .thread_id = ScriptedAgent::kThreadId},
        start, "cudaLaunchKernel"));
    job_->Write(GpuRecordOf(
        abi::RecordType::kGpuActivity,
        abi::GpuActivity{.end_ns = end, .correlation = correlation, .kind = abi::GpuKind::kKernel},
        start, kernel));
  }

  Simulation simulation_;
  DaemonClock clock_{simulation_, abi::ClockKind::kCounter};
  const int64_t origin_ns_ = clock_.NowNs();
  BufferBudget budget_{abi::kMinBufferBytes};  // So a second buffer at once would be refused.
  const RecordingContext context_{simulation_, clock_, budget_, testing::TempDir()};
  std::deque<Listener> listeners_;
  std::unique_ptr<ScriptedAgent> job_;
  std::unique_ptr<Recording> recording_;
};

}  // namespace planetrace
