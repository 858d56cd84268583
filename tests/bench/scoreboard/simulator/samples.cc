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

}  // namespace

void RecordSamples(const Plan& plan, const Job& job, int rank, int pid, const Window& window,
                   SessionBuilder& session) {
  StackTableBuilder stacks;
  std::vector<Sample> samples;  // Of each kind of work on the host.
  for (int work = 0; work < static_cast<int>(Work::kForwardKernel); ++work) {
    const Site site = SiteOf(static_cast<Work>(work));
    uint32_t stack = stacks.Push(0, {FrameKind::kPython, "<module>", "/job/train.py", 1, 60});
    stack =
        stacks.Push(stack, {FrameKind::kPython, "train", "/job/train.py", 35, site.line_in_loop});
    for (const StackFrame& frame : site.callees) stack = stacks.Push(stack, frame);
    samples.push_back(
        {.activity = site.system_call.empty() ? ThreadActivity::kRunning : ThreadActivity::kBlocked,
         .stack = stack,
         .system_call = site.system_call});
  }

  ChunkBuilder plane(kHostPlane);
  const uint32_t run = plane.RunOf({pid, LineKind::kSamples, "python", window.host_start_ns});
  const auto interval_ns = static_cast<int64_t>(Dice({plan.seed, rank, 6}).Between(9.2e6, 10.8e6));
  int64_t taken = 0;
  for (const Operation& operation : job.ranks[rank].operations) {
    if (operation.lane != kHostLane || operation.start_ns == kNever) continue;
    // Each sample stands for the time since the one before it.
    const int64_t due =
        (std::min(operation.end_ns, window.stop_ns) - window.start_ns) / interval_ns;
    if (due <= taken) continue;
    Sample sample = samples[static_cast<int>(operation.work)];
    if (operation.waits_for_core) sample.activity = ThreadActivity::kWaitingForCore;
    sample.count = due - taken;
    plane.Add(run, taken * interval_ns * 1000, (due - taken) * interval_ns * 1000,
              NameOf(sample.activity), StatsOf(sample));
    taken = due;
  }
  Chunk chunk = plane.Finish();
  chunk.stacks = stacks.Finish();
  session.AddChunk(chunk);
}

}  // namespace planetrace::simulator
