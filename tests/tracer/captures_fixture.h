// Drives the agent's captures with stand-in tracers and no threads. A tracer takes a step only when
// the test lets it, so one that is never let hangs. Time is a number that the test moves on.
#pragma once

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "tests/tracer/test_buffer.h"
#include "tracer/agent/captures.h"
#include "tracer/agent/events.h"

// As hidden as the agent's classes, which the fixture holds.
#pragma GCC visibility push(hidden)
namespace planetrace::agent::captures_test {

using abi::MessageType;
using abi::RecordType;
using Lines = std::vector<std::string>;
using Fields = std::map<std::string_view, int64_t>;

inline constexpr std::string_view kGpu = abi::field::kGpu;
inline constexpr std::string_view kPython = abi::field::kPython;
inline constexpr std::string_view kLevel = abi::field::kLevel;
inline constexpr std::string_view kOption = "option";
inline constexpr int64_t kPrepareTimeoutMs = 10'000;

inline Lines steps_taken;
inline Lines answers_sent;
inline std::map<Source, TracerThread*> launched_threads;
inline bool flush_fails;
inline bool threads_fail;

// It has every step, as the tracer of an interpreter does.
inline constexpr Tracer kFakePython = {
    .name = "Python",
    .source = Source::kPython,
    .wanted = [](const abi::Message& request) { return request.Number(kPython) != 0; },
    .options = [](const abi::Message& request) -> uint32_t { return request.Number(kOption); },
    .configure =
        [](uint32_t options) { steps_taken.push_back("options " + std::to_string(options)); },
    .prepare = [](int64_t /*timeout_ms*/) { steps_taken.emplace_back("prepare"); },
    .start = [] { steps_taken.emplace_back("start"); },
    .pause = [] { steps_taken.emplace_back("pause"); },
    .flush =
        [](const Audience& stopping) {
          steps_taken.emplace_back("flush");
          if (flush_fails) ReportLoss(stopping, "not flushed");
        },
    .stop = [] { steps_taken.emplace_back("stop"); }};

inline constexpr Tracer kFakeCupti = {
    .name = "CUPTI",
    .source = Source::kCupti,
    .wanted = [](const abi::Message& request) { return request.Number(kGpu) != 0; },
    .prepare = [](int64_t /*timeout_ms*/) { steps_taken.emplace_back("attach"); },
    .flush = [](const Audience& /*stopping*/) { steps_taken.emplace_back("flush GPU"); },
    .stop = [] { steps_taken.emplace_back("detach"); }};

inline bool PretendToStartThread(TracerThread& thread) {
  launched_threads[thread.tracer().source] = &thread;
  return !threads_fail;
}

inline void KeepAnswer(MessageType type, uint64_t serial, const char* error) {
  const std::string what = error != nullptr                 ? "error "
                           : type == MessageType::kPrepared ? "prepared "
                           : type == MessageType::kStarted  ? "started "
                                                            : "stopped ";
  answers_sent.push_back(what + std::to_string(serial));
}

// A capture's serial is also the number of its account.
class CapturesTest : public testing::Test {
 protected:
  CapturesTest() {
    steps_taken = answers_sent = {};
    launched_threads.clear();
    flush_fails = threads_fail = false;
  }
  ~CapturesTest() override {
    captures_.Abandon("the test is over", Captures::Ending::kBroken, now_ms_);
    Pass(abi::kTracerStopPatienceMs);
    EXPECT_EQ(captures_.region(), nullptr);
  }

  bool TakeStep(Source source) {
    TracerThread* thread = launched_threads[source];
    if (thread == nullptr || thread->step() <= TracerThread::Step::kNone) return false;
    thread->DoStep();
    return true;
  }

  // Lets every tracer that does not hang do all that it can.
  void Pass(int64_t duration_ms) {
    now_ms_ += duration_ms;
    for (bool has_moved = true; has_moved;) {
      captures_.Advance(now_ms_);
      has_moved = false;
      for (const Source source : {Source::kPython, Source::kCupti}) {
        if (!hanging_.contains(source)) has_moved |= TakeStep(source);
      }
    }
  }

  void Prepare(uint64_t serial, Fields fields = {}) {
    fields.insert({{abi::field::kBufferBytes, buffer_.layout().total_bytes},
                   {abi::field::kAccount, serial},
                   {abi::field::kTagLevels, 1},
                   {abi::field::kTimeoutMs, kPrepareTimeoutMs},
                   {kLevel, 2}});
    abi::Message request(MessageType::kPrepare, serial);
    for (const auto& [key, value] : fields) request.Add(key, value);
    captures_.Prepare(request, std::exchange(is_first_, false) ? buffer_.fd() : -1, now_ms_);
    Pass(0);
  }
  void Start(uint64_t serial) {
    buffer_.account(serial).start_ticks = Ticks();
    buffer_.account(serial).stop_ticks = UINT64_MAX;
    captures_.Start(serial);
    Pass(0);
  }
  void Record(uint64_t serial, const Fields& fields = {}) {
    Prepare(serial, fields);
    Start(serial);
  }
  void Stop(uint64_t serial, bool keep_buffer = true) {
    captures_.Stop(serial, keep_buffer, now_ms_);
    Pass(0);
  }

  static void FillBuffer() {
    while (Emit(RecordType::kThreadName, Track::kScopes, {})) {
    }
  }

  static Lines Steps() { return std::exchange(steps_taken, {}); }
  static Lines Answers() { return std::exchange(answers_sent, {}); }

  std::vector<TestBuffer::Record> Drain(RecordType type) {
    std::vector<TestBuffer::Record> records = buffer_.Drain();
    std::erase_if(records, [type](const auto& record) { return record.head.type != type; });
    return records;
  }

  TestBuffer buffer_;
  TracerRun runs_[2] = {{kFakePython, PretendToStartThread}, {kFakeCupti, PretendToStartThread}};
  Captures captures_{runs_, KeepAnswer};
  std::set<Source> hanging_;
  int64_t now_ms_ = 0;
  bool is_first_ = true;
};

}  // namespace planetrace::agent::captures_test
#pragma GCC visibility pop
