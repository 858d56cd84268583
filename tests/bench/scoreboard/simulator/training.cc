#include "tests/bench/scoreboard/simulator/training.h"

#include <algorithm>

#include "proto/xplane/vocabulary.h"
#include "tests/bench/scoreboard/simulator/runtime.h"

namespace planetrace::simulator {
namespace {

class TrainingLoop {
 public:
  TrainingLoop(const Plan& plan, Job& job, Groups& groups, int rank)
      : plan_(plan),
        record_(job.ranks[rank]),
        rank_(rank),
        place_(plan.PlaceOf(rank)),
        runtime_(plan, job, rank),
        noise_({plan.seed, rank, 3}) {
    JoinGroups(groups);
    // Sizes follow from the groups of rank 0, so that all ranks agree on them.
    const auto first = [&](const Membership& own, Axis axis) {
      return own.group == kNone ? 0 : groups.Find(axis, 0, [](int) { return 0; });
    };
    const double pass_ns = plan.compute_ns / (plan.microbatches * plan.layers);
    gradient_bytes_ = runtime_.BytesFor(first(replicas_, Axis::kReplicas),
                                        plan.gradient_share * plan.compute_ns / plan.layers);
    shard_bytes_ = runtime_.BytesFor(first(shards_, Axis::kShards), 0.04 * pass_ns);
    token_bytes_ = runtime_.BytesFor(first(experts_, Axis::kExperts), 0.05 * pass_ns);
    activation_bytes_ = runtime_.BytesFor(world_.group, 0.04 * pass_ns);
  }

  void Train() {
    for (step_ = 0; step_ <= plan_.last_step() + plan_.steps_after; ++step_) Step();
  }

 private:
  // The link to the stage before or after this one.
  struct Link {
    Membership forward;
    Membership backward;
    int last_send = kNone;
  };

  void JoinGroups(Groups& groups) {
    const auto along = [&](Axis axis, int Place::*index, int first, int size) {
      if (size == 1) return Membership();
      return runtime_.Join(groups.Find(axis, size, [&](int i) {
        Place place = place_;
        place.*index = first + i;
        return plan_.RankAt(place);
      }));
    };
    world_ = runtime_.Join(groups.Find(Axis::kWorld, plan_.ranks, [](int i) { return i; }));
    const std::vector<int> near = plan_.NeighboursOf(rank_);
    neighbours_ = runtime_.Join(
        groups.Find(Axis::kNeighbours, std::ssize(near), [&](int i) { return near[i]; }));
    shards_ = along(Axis::kShards, &Place::shard, 0, plan_.shards);
    replicas_ = along(Axis::kReplicas, &Place::replica, 0, plan_.replicas);
    experts_ = along(Axis::kExperts, &Place::replica,
                     place_.replica - place_.replica % plan_.experts, plan_.experts);
    stages_ = along(Axis::kStages, &Place::stage, 0, plan_.stages);
    const auto link_from = [&](int stage) {
      if (stage < 0 || stage + 1 >= plan_.stages) return Link();
      return Link{along(Axis::kForward, &Place::stage, stage, 2),
                  along(Axis::kBackward, &Place::stage, stage, 2)};
    };
    previous_ = link_from(place_.stage - 1);
    next_ = link_from(place_.stage);
  }

  // The fault of that type, if it strikes this rank in this step.
  const Fault* Striking(FaultType type) const {
    for (const Fault& fault : plan_.faults) {
      if (fault.type != type || !fault.StrikesIn(step_)) continue;
      switch (type) {
        case FaultType::kHotHost:
        case FaultType::kBusyHost:
          return fault.rank / kRanksPerHost == rank_ / kRanksPerHost ? &fault : nullptr;
        case FaultType::kGcPauses:
          return plan_.PausedIn(step_) == rank_ ? &fault : nullptr;
        case FaultType::kUnevenSequences:
        case FaultType::kSharedStall:
          return &fault;
        default:
          return fault.rank == rank_ ? &fault : nullptr;
      }
    }
    return nullptr;
  }
  double SizeOf(FaultType type) const {
    const Fault* fault = Striking(type);
    return fault == nullptr ? 0 : fault->size;
  }
  void Lose(FaultType type, Work work, double ns) {
    if (const Fault* fault = Striking(type)) runtime_.Host(work, fault->size * ns);
  }

  // The time of one layer's forward and backward pass.
  double LayerNs(int microbatch) const {
    double ns = 0.96 * plan_.compute_ns / (plan_.microbatches * plan_.layers);
    ns *= 1 + SizeOf(FaultType::kSlowGpu) + SizeOf(FaultType::kHotHost);
    for (const Fault& fault : plan_.faults) {
      if (fault.type != FaultType::kHeavyStage) continue;
      // Mending it shares the extra work among the stages. The work does not go away.
      const bool is_heavy = plan_.PlaceOf(fault.rank).stage == place_.stage;
      ns *= 1 + (fault.is_mended ? fault.size / plan_.stages : is_heavy ? fault.size : 0);
    }
    const double sigma = SizeOf(FaultType::kUnevenSequences);
    if (sigma > 0) ns *= Dice({plan_.seed, place_.replica, step_, microbatch, 4}).Factor(sigma);
    return ns;
  }

  void AddPhase(absl::string_view name, int first, int number) {
    record_.phases.push_back({name, first, runtime_.last_on_host(), number});
    after_last_phase_ = runtime_.next_index();
  }
  void EndStep() {
    record_.steps.push_back({"step", step_start_, runtime_.last_on_host(), step_});
    after_last_phase_ = step_start_ = runtime_.next_index();
  }

  void Block(Membership& in, Work work, int64_t bytes) {
    if (in.group != kNone) runtime_.Await(runtime_.Collective(in, work, bytes));
  }

  void Layer(Work kernel, double ns) {
    if (plan_.gradients == Gradients::kSharded) Block(replicas_, Work::kAllGather, gradient_bytes_);
    runtime_.Compute(kernel, plan_.experts > 1 ? ns / 2 : ns);
    Block(shards_, Work::kAllReduce, shard_bytes_);
    if (plan_.experts == 1) return;
    Block(experts_, Work::kAllToAll, token_bytes_);
    runtime_.Compute(Work::kExpertKernel, ns / 2 * noise_.Factor(0.02));
    Block(experts_, Work::kAllToAll, token_bytes_);
  }

  void Forward(int microbatch) {
    const double share_ns = plan_.compute_ns / plan_.microbatches;
    if (place_.stage == 0) {
      const double ns = share_ns * (0.004 * noise_.Factor(0.3) + SizeOf(FaultType::kSlowLoader));
      AddPhase(kLoadingPhase, runtime_.Host(Work::kLoad, ns), loads_++);
    }
    Lose(FaultType::kSlowCode, Work::kAugment, share_ns);
    if (microbatch == 0) Lose(FaultType::kGcPauses, Work::kFullGc, plan_.compute_ns);
    if (noise_.Chance(0.1 / plan_.microbatches)) runtime_.Host(Work::kYoungGc, 1.2e6);
    for (int i = 0; i < plan_.layers; ++i) Layer(Work::kForwardKernel, LayerNs(microbatch) / 3);
  }

  void ReduceGradients(int64_t bytes) {
    Work work = plan_.gradients == Gradients::kSharded ? Work::kReduceScatter : Work::kAllReduce;
    const bool is_first = last_reduction_ == kNone;
    const Fault* mismatch = is_first ? Striking(FaultType::kMismatch) : nullptr;
    if (mismatch != nullptr && mismatch->variant % 2 == 0) work = Work::kBroadcast;
    if (mismatch != nullptr && mismatch->variant % 2 == 1) bytes /= 2;
    last_reduction_ = runtime_.Collective(replicas_, work, bytes);
    if (mismatch != nullptr || (is_first && Striking(FaultType::kStalled) != nullptr)) {
      runtime_.NeverEnd(last_reduction_);
    }
  }

  void Backward(int microbatch) {
    if (after_last_phase_ <= runtime_.last_on_host()) {
      AddPhase(kForwardPhase, after_last_phase_, kNone);
    }
    const int first = runtime_.next_index();
    runtime_.Enter(Work::kBackward);
    const bool reduces =
        microbatch + 1 == plan_.microbatches && plan_.gradients != Gradients::kAtEnd;
    for (int i = 0; i < plan_.layers; ++i) {
      Layer(Work::kBackwardKernel, LayerNs(microbatch) * 2 / 3);
      if (reduces) ReduceGradients(gradient_bytes_);
    }
    if (reduces && plan_.stages == 1) runtime_.Await(last_reduction_);
    AddPhase(kBackwardPhase, first, backward_passes_++);
    runtime_.Enter(Work::kForward);
  }

  void Exchange(Link& link, Work work) {
    if (link.forward.group == kNone) return;
    const bool is_next = &link == &next_;
    if (plan_.fuses_transfers) {
      const int peer = place_.stage + (is_next ? 1 : -1);
      return runtime_.Await(
          runtime_.Transfer(link.forward, stages_, peer, work, activation_bytes_));
    }
    const auto transfer = [&](Membership& pair, Work way) {
      return runtime_.Transfer(pair, pair, 1 - pair.own_rank, way, activation_bytes_);
    };
    if (work != Work::kReceive) {
      link.last_send = transfer(is_next ? link.forward : link.backward, Work::kSend);
    }
    if (work != Work::kSend) {
      runtime_.Await(transfer(is_next ? link.backward : link.forward, Work::kReceive));
    }
  }

  // 1F1B: some forward passes to fill the pipeline, then one of each in turn, then what is left.
  void RunMicrobatches() {
    const int ahead = plan_.stages - 1 - place_.stage;
    const int steady = plan_.microbatches - ahead;
    for (int i = 0; i < ahead; ++i) {
      Exchange(previous_, Work::kReceive);
      Forward(i);
      Exchange(next_, Work::kSend);
    }
    Exchange(previous_, Work::kReceive);
    for (int i = 0; i < steady; ++i) {
      Forward(ahead + i);
      Exchange(next_, Work::kSendAndReceive);
      Backward(i);
      Exchange(previous_, i + 1 == steady ? Work::kSend : Work::kSendAndReceive);
    }
    for (int i = steady; i < plan_.microbatches; ++i) {
      Exchange(next_, Work::kReceive);
      Backward(i);
      Exchange(previous_, Work::kSend);
    }
    for (const Link* link : {&previous_, &next_}) {
      if (link->last_send != kNone) runtime_.Await(link->last_send);
    }
  }

  void Step() {
    runtime_.set_step(step_);
    runtime_.link_slowdown = SizeOf(FaultType::kSlowLink);
    runtime_.wait_for_core = SizeOf(FaultType::kBusyHost);
    Lose(FaultType::kPeriodicStall, Work::kSnapshot, plan_.compute_ns);
    Lose(FaultType::kSharedStall, Work::kSnapshot, plan_.compute_ns);
    Lose(FaultType::kSingleStall, Work::kDownload, plan_.compute_ns);
    if (Striking(FaultType::kAbsent) != nullptr) runtime_.NeverEnd(runtime_.Host(Work::kLog, 0));
    if (Striking(FaultType::kDeath) != nullptr) runtime_.NeverEnd(runtime_.Host(Work::kAugment, 0));

    last_reduction_ = kNone;
    RunMicrobatches();
    if (plan_.gradients == Gradients::kAtEnd) ReduceGradients(gradient_bytes_ * plan_.layers);
    if (plan_.gradients == Gradients::kAtEnd || plan_.stages > 1) runtime_.Await(last_reduction_);
    if (plan_.reduces_metrics) {
      const bool swaps = Striking(FaultType::kDeadlock) != nullptr;
      Block(swaps ? world_ : neighbours_, Work::kAllReduce, sizeof(float));
      Block(swaps ? neighbours_ : world_, Work::kAllReduce, sizeof(float));
    }
    const int first = runtime_.next_index();
    runtime_.Enter(Work::kOptimize);
    record_.updates.push_back(runtime_.Compute(Work::kOptimizerKernel, 0.04 * plan_.compute_ns));
    runtime_.Enter(Work::kForward);
    AddPhase(kOptimizerPhase, first, step_);

    if (!plan_.marks_steps) EndStep();
    const int awaited_step = plan_.runs_ahead ? step_ - 1 : step_;
    if (plan_.has_gpu && awaited_step >= 0) {
      runtime_.Host(Work::kSynchronize, 20e3, record_.updates[awaited_step]);
    }
    if (plan_.marks_steps) EndStep();
  }

  const Plan& plan_;
  Rank& record_;
  const int rank_;
  const Place place_;
  Runtime runtime_;
  Dice noise_;
  Membership world_, neighbours_, shards_, replicas_, experts_, stages_;
  Link previous_, next_;
  int64_t gradient_bytes_ = 0, shard_bytes_ = 0, token_bytes_ = 0, activation_bytes_ = 0;
  int step_ = 0, loads_ = 0, backward_passes_ = 0;
  int step_start_ = 0, after_last_phase_ = 0, last_reduction_ = kNone;  // Operations.
};

}  // namespace

Job Simulate(const Plan& plan) {
  Job job;
  job.ranks.resize(plan.ranks);
  Groups groups(job);
  for (int rank = 0; rank < plan.ranks; ++rank) {
    TrainingLoop(plan, job, groups, rank).Train();
    job.ranks[rank].operations.shrink_to_fit();
  }
  Run(job);
  return job;
}

}  // namespace planetrace::simulator
