#include <map>

#include "absl/strings/str_cat.h"
#include "proto/base/contract.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/cuts.h"
#include "proto/xplane/training_stats.h"
#include "proto/xplane/vocabulary.h"
#include "tests/bench/scoreboard/simulator/dice.h"
#include "tests/bench/scoreboard/simulator/recorder.h"
#include "tracer/abi/rank_list.h"

namespace planetrace::simulator {
namespace {

struct WorkNames {
  absl::string_view kernel;
  absl::string_view nccl;
  absl::string_view gloo;
};

WorkNames NamesOf(Work work) {
  constexpr absl::string_view kTransferKernel = "ncclDevKernel_SendRecv";
  switch (work) {
    case Work::kForwardKernel:
      return {"sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"};
    case Work::kBackwardKernel:
      return {"sm90_xmma_gemm_bf16bf16_bf16f32_f32_nt_n_tilesize128x256x64"};
    case Work::kExpertKernel:
      return {"grouped_gemm_kernel"};
    case Work::kOptimizerKernel:
      return {"multi_tensor_apply_kernel"};
    case Work::kAllReduce:
      return {"ncclDevKernel_AllReduce_Sum_f32_RING_LL", "AllReduce", "all_reduce"};
    case Work::kAllGather:
      return {"ncclDevKernel_AllGather_RING_LL", "AllGather", "all_gather"};
    case Work::kReduceScatter:
      return {"ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", "ReduceScatter", "reduce_scatter"};
    case Work::kBroadcast:
      return {"ncclDevKernel_Broadcast_RING_LL", "Broadcast", "broadcast"};
    case Work::kAllToAll:
      return {kTransferKernel, "AllToAll", "all_to_all"};
    case Work::kReceive:
      return {kTransferKernel, "Recv", "recv"};
    default:  // A fused kernel is labelled with its first operation.
      return {kTransferKernel, "Send", "send"};
  }
}

class EventRecorder {
 public:
  EventRecorder(const Plan& plan, const Job& job, int rank, const Window& window, ChunkSink sink)
      : plan_(plan),
        job_(job),
        rank_(job.ranks[rank]),
        pid_(PidOf(rank)),
        window_(window),
        sink_(sink),
        uuid_(absl::StrCat("GPU-", rank)),
        gpu_(rank % kRanksPerHost) {}

  void Record() {
    for (const Span& step : rank_.steps) {
      AddInt(stat::kIsRoot, 1);
      AddInt(stat::kStepNumber, plan_.first_step_number + step.number);
      AddText(stat::kStepOrigin, plan_.marks_steps ? kMarkerOrigin : kOptimizerOrigin);
      WriteSpan(LineKind::kSteps, step);
    }
    for (const Span& phase : rank_.phases) {
      // A forward pass is known only once its backward pass begins.
      if (phase.number == kNone && rank_.operations[phase.last].end_ns > window_.stop_ns) continue;
      if (phase.number != kNone) AddInt(stat::kPhaseCount, plan_.first_step_number + phase.number);
      WriteSpan(LineKind::kPhases, phase);
    }
    for (const Operation& operation : rank_.operations) {
      if (operation.lane == kHostLane) {
        RecordHostWork(operation);
      } else if (!plan_.has_gpu) {
        RecordGlooCall(operation);
      } else if (operation.work != Work::kStreamWait) {
        RecordKernel(operation);
      }
    }
    RecordQuietGroups();
    for (auto& [key, plane] : planes_) Flush(plane, key.first);
  }

 private:
  struct Progress {
    Call call;
    int64_t entered = 0;
    int64_t finished = 0;
    int64_t quiet_since_ns = 0;
  };

  void AddInt(absl::string_view key, int64_t value) {
    stats_.push_back({key, StatValue::Int(value)});
  }
  void AddUint(absl::string_view key, uint64_t value) {
    stats_.push_back({key, StatValue::Uint(value)});
  }
  void AddText(absl::string_view key, absl::string_view text) {
    stats_.push_back({key, StatValue::Text(text)});
  }

  void Flush(ChunkBuilder& plane, bool is_gpu) {
    if (plane.row_count() == 0) return;
    if (is_gpu) plane.AddPlaneStat({stat::kGpuUuid, StatValue::Text(uuid_)});
    sink_(plane.Finish());
  }

  ChunkBuilder& PlaneFor(bool is_gpu, int64_t end_ns) {
    const std::pair key(is_gpu, window_.FlushOf(end_ns));
    if (const auto found = planes_.find(key); found != planes_.end()) return found->second;
    if (!is_gpu) return planes_.try_emplace(key, kHostPlane).first->second;
    return planes_.try_emplace(key, absl::StrCat(kGpuPlanePrefix, gpu_), gpu_).first->second;
  }

  // Writes what the window holds of an event, with the stats that were added since the last.
  void Write(LineKind kind, int64_t start_ns, int64_t end_ns, absl::string_view name,
             int lane = 0) {
    const bool is_kernel = kind == LineKind::kStream;
    const int64_t from_ns =
        is_kernel || kind == LineKind::kCudaApi ? window_.detail_from_ns() : window_.start_ns;
    if (std::max(start_ns, from_ns) < window_.stop_ns && end_ns >= from_ns) {
      const bool began_before = start_ns < from_ns;
      if (end_ns > window_.stop_ns) {
        AddText(stat::kCut,
                window_.ends_by_exit ? kCutAtExit : (began_before ? kCutAtBoth : kCutAtStop));
      } else if (began_before) {
        AddText(stat::kCut, kCutAtStart);
      }
      end_ns = std::min(end_ns, window_.stop_ns);
      ChunkBuilder& plane = PlaneFor(is_kernel, end_ns);
      start_ns = window_.OnHost(std::max(start_ns, from_ns));
      end_ns = window_.OnHost(end_ns);
      const int id = is_kernel ? 6 + lane : pid_;
      const uint32_t run = plane.RunOf(
          {id, kind, is_kernel ? absl::StrCat("Stream #", id) : "python", window_.host_start_ns});
      plane.Add(run, start_ns * 1000, (end_ns - start_ns) * 1000, name, stats_);
      if (plane.IsFull()) Flush(plane, is_kernel);
    }
    stats_.clear();
  }

  void WriteSpan(LineKind kind, const Span& span) {
    Write(kind, rank_.operations[span.first].start_ns, rank_.operations[span.last].end_ns,
          span.name);
  }

  void RecordHostWork(const Operation& operation) {
    if (operation.work == Work::kYoungGc || operation.work == Work::kFullGc) {
      AddInt(stat::kGeneration, operation.work == Work::kFullGc ? 2 : 1);
      Write(LineKind::kPauses, operation.start_ns, operation.end_ns, kGarbageCollection);
    } else if (operation.work == Work::kSynchronize) {
      AddInt(stat::kCorrelationId, ++cuda_calls_);
      Write(LineKind::kCudaApi, operation.start_ns, operation.end_ns,
            plan_.runs_ahead ? "cudaEventSynchronize" : "cudaStreamSynchronize");
    }
  }

  void AddGroup(const Call& call) {
    const Group& group = job_.groups[call.group];
    AddUint(stat::kCommunicator, Dice({plan_.seed, call.group, 5}).Bits());
    AddInt(stat::kCommunicatorRank, call.own_rank);
    AddInt(stat::kCommunicatorSize, std::ssize(group.members));
    if (!group.is_named) return;
    const auto [texts, is_new] = group_texts_.try_emplace(call.group);
    if (is_new) {
      char buffer[1000];
      texts->second = {absl::StrCat(call.group),
                       std::string(abi::FormatRankList(group.members, buffer))};
    }
    AddText(stat::kGroupName, texts->second.first);
    AddText(stat::kGroupRanks, texts->second.second);
  }

  void AddCall(const Call& call, absl::string_view name) {
    AddGroup(call);
    AddText(stat::kCollective, name);
    if (call.sequence != kNone) AddUint(stat::kCollectiveSequence, call.sequence);
    AddUint(stat::kCollectiveBytes, call.bytes);
    AddText(stat::kCollectiveType, "float32");
    if (call.peer != kNone) AddInt("peer", call.peer);
  }

  // The events of the NCCL line.
  void RecordQueuing(const Operation& operation, int64_t queued_ns) {
    Call call = rank_.calls[operation.call];
    const auto write = [&](Work work) {
      AddCall(call, NamesOf(work).nccl);
      Write(LineKind::kNccl, queued_ns, queued_ns, NamesOf(work).nccl);
    };
    // An all-to-all's sends and receives would be most of a large session.
    if (operation.work == Work::kAllToAll && plan_.ranks <= 128) {
      call.bytes /= plan_.experts;
      for (call.peer = 0; call.peer < plan_.experts; ++call.peer) {
        write(Work::kSend);
        write(Work::kReceive);
      }
      call = rank_.calls[operation.call];
    }
    write(operation.work);
    if (operation.work == Work::kSendAndReceive) write(Work::kReceive);
  }

  void RecordKernel(const Operation& operation) {
    constexpr int64_t kLaunchCallNs = 6000;
    const int64_t launched_ns = rank_.operations[operation.after[0]].end_ns;
    if (launched_ns == kNever) return;
    AddInt(stat::kCorrelationId, ++cuda_calls_);
    Write(LineKind::kCudaApi, launched_ns - kLaunchCallNs, launched_ns, "cudaLaunchKernel");
    if (operation.call != kNone) {
      RecordQueuing(operation, launched_ns);
      AddCall(rank_.calls[operation.call], NamesOf(operation.work).nccl);
    }
    AddInt(stat::kCorrelationId, cuda_calls_);
    AddInt(stat::kStepNumber, plan_.first_step_number + operation.step);
    Write(LineKind::kStream, operation.start_ns, operation.end_ns, NamesOf(operation.work).kernel,
          operation.lane);
  }

  void RecordGlooCall(const Operation& operation) {
    const int64_t issued_ns = rank_.operations[operation.after[0]].end_ns;
    if (issued_ns >= window_.stop_ns) return;
    Call call = rank_.calls[operation.call];
    const auto write = [&](Work work) {
      AddCall(call, NamesOf(work).gloo);
      if (issued_ns < window_.start_ns) AddInt("open_before_ns", window_.start_ns - issued_ns);
      Write(LineKind::kCollectives, issued_ns, operation.end_ns, NamesOf(work).gloo);
    };
    write(operation.work);
    if (operation.work == Work::kSendAndReceive) {
      call.sequence = call.receive_sequence;
      write(Work::kReceive);
    }
    Progress& progress = progress_[call.group];
    progress.call = call;
    if (call.peer != kNone) return;
    progress.entered = call.sequence;
    if (operation.end_ns <= window_.stop_ns) progress.finished = call.sequence;
    progress.quiet_since_ns = issued_ns;
  }

  void RecordQuietGroups() {
    constexpr int64_t kSecondNs = 1'000'000'000;
    for (const auto& [group, progress] : progress_) {
      for (int64_t ns = std::max(progress.quiet_since_ns + kSecondNs, window_.start_ns);
           ns < window_.stop_ns; ns += kSecondNs) {
        AddGroup(progress.call);
        AddUint("last_entered", progress.entered);
        AddUint("last_finished", progress.finished);
        Write(LineKind::kCollectives, ns, ns, "group progress");
      }
    }
  }

  const Plan& plan_;
  const Job& job_;
  const Rank& rank_;
  const int pid_;
  const Window window_;
  const ChunkSink sink_;
  const std::string uuid_;
  const int gpu_;
  std::map<std::pair<bool, int64_t>, ChunkBuilder> planes_;  // By whether of the GPU, and flush.
  std::vector<NamedStat> stats_;
  std::map<int, std::pair<std::string, std::string>> group_texts_;  // Its name and its members.
  std::map<int, Progress> progress_;
  int64_t cuda_calls_ = 0;
};

}  // namespace

v1::Process DescribeRank(const Plan& plan, int rank) {
  v1::Process process;
  process.set_pid(PidOf(rank));
  process.set_rank(rank);
  process.set_status(kComplete);
  process.set_job("simulated");
  process.set_role(kRankRole);
  process.set_command("python train.py");
  process.set_world_size(plan.ranks);
  process.set_local_rank(rank % kRanksPerHost);
  return process;
}

void RecordEvents(const Plan& plan, const Job& job, int rank, const Window& window,
                  ChunkSink sink) {
  EventRecorder(plan, job, rank, window, sink).Record();
}

}  // namespace planetrace::simulator
