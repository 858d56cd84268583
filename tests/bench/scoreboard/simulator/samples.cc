#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/stack_table_builder.h"
#include "proto/xplane/vocabulary.h"
#include "tests/bench/scoreboard/simulator/dice.h"
#include "tests/bench/scoreboard/simulator/recorder.h"

namespace planetrace::simulator {
namespace {

// Where the main thread is while it does some work.
struct Site {
  int line_in_loop = 0;
  std::vector<StackFrame> callees;
  absl::string_view system_call;  // Empty while it runs.
};

Site SiteOf(Work work) {
  constexpr FrameKind kPython = FrameKind::kPython;
  constexpr absl::string_view kLoader = "/venv/site-packages/torch/utils/data/dataloader.py";
  constexpr absl::string_view kC10d = "/venv/site-packages/torch/distributed/distributed_c10d.py";
  const StackFrame backward{kPython, "Tensor.backward", "/venv/site-packages/torch/_tensor.py", 570,
                            625};
  switch (work) {
    case Work::kLoad:
      return {41,
              {{kPython, "_BaseDataLoaderIter.__next__", kLoader, 720, 733},
               {kPython, "_MultiProcessingDataLoaderIter._try_get_data", kLoader, 1270, 1284}},
              "poll"};
    case Work::kAugment:
      return {42, {{kPython, "mix_examples", "/job/data.py", 12, 17}}};
    case Work::kBackward:
      return {45, {backward}};
    case Work::kWaitForGradients:
      return {45, {backward}, "futex"};
    case Work::kWaitForCollective:
      return {46, {{kPython, "all_reduce", kC10d, 2900, 2980}}, "futex"};
    case Work::kWaitForTransfer:
      return {44, {{kPython, "exchange", "/job/schedule.py", 20, 28}}, "futex"};
    case Work::kOptimize:
      return {47, {{kPython, "Adam.step", "/venv/site-packages/torch/optim/adam.py", 210, 246}}};
    case Work::kSynchronize:  // CUDA spins while it waits.
      return {48, {{FrameKind::kNative, "cudaStreamSynchronize", "libcudart.so.12"}}};
    case Work::kSnapshot:
      return {50, {{kPython, "write_snapshot", "/job/state.py", 30, 36}}, "fsync"};
    case Work::kDownload:
      return {51, {{kPython, "fetch_index", "/job/data.py", 55, 58}}, "recvfrom"};
    case Work::kLog:
      return {52, {{kPython, "publish", "/job/state.py", 70, 72}}, "futex"};
    default:
      return {43, {{kPython, "Model.forward", "/job/model.py", 80, 84}}};
  }
}

// A thread that only ever waits.
struct HelperThread {
  const char* name;
  absl::string_view system_call;
  std::vector<StackFrame> frames;
};

std::vector<HelperThread> HelperThreads() {
  constexpr FrameKind kPython = FrameKind::kPython;
  constexpr absl::string_view kThreading = "/usr/lib/python3.12/threading.py";
  const auto native = [](absl::string_view library, absl::string_view loop,
                         absl::string_view wait) {
    return std::vector<StackFrame>{{FrameKind::kNative, "clone3", "libc.so.6"},
                                   {FrameKind::kNative, "start_thread", "libc.so.6"},
                                   {FrameKind::kNative, loop, library},
                                   {FrameKind::kNative, wait, "libc.so.6"}};
  };
  return {{"pt_autograd_0", "futex",
           native("libtorch_cpu.so", "torch::autograd::ReadyQueue::pop", "pthread_cond_wait")},
          {"pt_nccl_watchdg", "futex",
           native("libtorch_cuda.so", "c10d::ProcessGroupNCCL::watchdogHandler",
                  "pthread_cond_timedwait")},
          {"cuda-EvtHandlr", "poll", native("libcuda.so.1", "libcuda.so.1", "poll")},
          {"pt_data_pin",
           "poll",
           {{kPython, "Thread._bootstrap", kThreading, 1016, 1030},
            {kPython, "Thread.run", kThreading, 999, 1010},
            {kPython, "_pin_memory_loop",
             "/venv/site-packages/torch/utils/data/_utils/pin_memory.py", 18, 59},
            {kPython, "Queue.get", "/usr/lib/python3.12/multiprocessing/queues.py", 98, 113}}}};
}

class SampleRecorder {
 public:
  SampleRecorder(const Plan& plan, const Job& job, int rank, const Window& window, ChunkSink sink)
      : rank_(job.ranks[rank]), pid_(PidOf(rank)), window_(window), sink_(sink) {
    StackTableBuilder stacks;
    for (int work = 0; work < static_cast<int>(Work::kForwardKernel); ++work) {
      const Site site = SiteOf(static_cast<Work>(work));
      uint32_t stack = stacks.Push(0, {FrameKind::kPython, "<module>", "/job/train.py", 1, 60});
      stack =
          stacks.Push(stack, {FrameKind::kPython, "train", "/job/train.py", 35, site.line_in_loop});
      for (const StackFrame& frame : site.callees) stack = stacks.Push(stack, frame);
      samples_.push_back({.activity = site.system_call.empty() ? ThreadActivity::kRunning
                                                               : ThreadActivity::kBlocked,
                          .stack = stack,
                          .system_call = site.system_call});
    }
    if (plan.has_helper_threads) {
      for (const HelperThread& thread : HelperThreads()) {
        helpers_.emplace_back(thread.name, Sample{.activity = ThreadActivity::kBlocked,
                                                  .stack = stacks.StackOf(thread.frames),
                                                  .system_call = thread.system_call});
      }
    }
    stacks_ = stacks.Finish();
  }

  // Takes a sample after each interval since `start_ns`, and closes a chunk after each `flush_ns`.
  void Record(int64_t start_ns, int64_t stop_ns, int64_t interval_ns, int64_t flush_ns) {
    start_ns_ = start_ns;
    interval_ns_ = interval_ns;
    flushed_ = taken_ = 0;
    const int64_t per_chunk = flush_ns / interval_ns;
    for (const Operation& operation : rank_.operations) {
      if (operation.lane != kHostLane || operation.start_ns >= stop_ns) continue;
      // Each sample stands for the time since the one before it.
      const int64_t due = (std::min(operation.end_ns, stop_ns) - start_ns) / interval_ns;
      while (taken_ < due) {
        Sample sample = samples_[static_cast<int>(operation.work)];
        if (operation.waits_for_core) sample.activity = ThreadActivity::kWaitingForCore;
        const int64_t last = std::min(due, flushed_ + per_chunk);
        Add(pid_, "python", sample, taken_, last);
        taken_ = last;
        if (taken_ == flushed_ + per_chunk) Flush();
      }
    }
    if (taken_ > flushed_) Flush();
  }

 private:
  // A row for the samples after the `from`th, up to the `to`th.
  void Add(int thread, const char* name, Sample sample, int64_t from, int64_t to) {
    const int64_t start_ns = window_.OnHost(start_ns_ + from * interval_ns_);
    const int64_t end_ns = window_.OnHost(start_ns_ + to * interval_ns_);
    sample.count = to - from;
    plane_.Add(plane_.RunOf({thread, LineKind::kSamples, name, window_.host_start_ns}),
               start_ns * 1000, (end_ns - start_ns) * 1000, NameOf(sample.activity),
               StatsOf(sample));
  }

  void Flush() {
    int thread = pid_;
    for (const auto& [name, sample] : helpers_) Add(thread += 100, name, sample, flushed_, taken_);
    flushed_ = taken_;
    Chunk chunk = plane_.Finish();
    chunk.stacks = stacks_;
    sink_(std::move(chunk));
  }

  const Rank& rank_;
  const int pid_;
  const Window window_;
  const ChunkSink sink_;
  StackTable stacks_;
  std::vector<Sample> samples_;  // Of each kind of work on the host.
  std::vector<std::pair<const char*, Sample>> helpers_;
  ChunkBuilder plane_{kHostPlane};
  int64_t start_ns_ = 0, interval_ns_ = 0;
  int64_t taken_ = 0, flushed_ = 0;  // Counts of samples.
};

}  // namespace

void RecordSamples(const Plan& plan, const Job& job, int rank, const Window& window,
                   ChunkSink sink) {
  const auto interval_ns = static_cast<int64_t>(Dice({plan.seed, rank, 6}).Between(9.2e6, 10.8e6));
  SampleRecorder recorder(plan, job, rank, window, sink);
  const int64_t detail_from_ns = std::min(window.detail_from_ns(), window.stop_ns);
  recorder.Record(window.start_ns, detail_from_ns, 10 * interval_ns, Window::kHistoryFlushNs);
  recorder.Record(detail_from_ns, window.stop_ns, interval_ns, window.flush_ns);
}

}  // namespace planetrace::simulator
