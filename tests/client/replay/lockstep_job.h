#pragma once

#include <functional>

#include "client/replay/job_graph.h"
#include "tests/client/made_job.h"

namespace planetrace::report {

inline void AddKernelCall(MadeJob& job, int64_t start_us, int64_t end_us, const char* name,
                          int communicator, std::vector<NamedStat> stats) {
  stats.push_back(Int(stat::kCommunicator, communicator));
  stats.push_back(Text(stat::kCollective, name));
  job.Add(LineKind::kStream, start_us, end_us - start_us, "ncclDevKernel_Generic", stats,
          20 + communicator);
}

// In each step every GPU computes, and then all-reduces in its group and then with all the others.
struct LockstepJob {
  using ByRankAndStep = std::function<int64_t(int rank, int step)>;

  int ranks = 4;
  int ranks_on_host = 1;
  int group_size = 2;
  int steps = 20;
  ByRankAndStep work_us = [](int, int) { return 8000; };
  ByRankAndStep gc_us = [](int, int) { return 0; };
  ByRankAndStep transfer_us = [](int, int) { return 1000; };  // Of the group that begins with it.
  std::function<int64_t(int rank)> skew_us = [](int) { return 0; };
  int64_t clock_bound_ns = 10'000;
  bool records_group = true;
  bool records_ends = true;

  int64_t ReadyUs(int rank, int step) const { return gc_us(rank, step) + work_us(rank, step); }
  int64_t GroupDoneUs(int rank, int step) const {
    const int first = rank - rank % group_size;
    int64_t us = 0;
    for (int other = first; other < first + group_size; ++other)
      us = std::max(us, ReadyUs(other, step));
    return us + transfer_us(first, step);
  }
  int64_t StepUs(int step) const {
    int64_t us = 0;
    for (int rank = 0; rank < ranks; rank += group_size) us = std::max(us, GroupDoneUs(rank, step));
    return us + 1000;
  }
  double TotalUs() const {
    double us = 0;
    for (int step = 0; step < steps; ++step) us += static_cast<double>(StepUs(step));
    return us;
  }

  void AddTo(MadeJob& job) const {
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank % ranks_on_host == 0) job.AddHost(absl::StrCat("node-", rank), clock_bound_ns);
      job.AddRank(rank).set_world_size(ranks);
      int64_t now = 100'000 + skew_us(rank);
      for (int step = 0; step < steps; now += StepUs(step++)) AddStep(job, rank, step, now);
    }
  }

  void AddStep(MadeJob& job, int rank, int step, int64_t now) const {
    job.AddStep(100 + step, now, StepUs(step));
    if (gc_us(rank, step) > 0)
      job.Add(LineKind::kPauses, now, gc_us(rank, step), std::string(kGarbageCollection));
    const std::vector<NamedStat> stats = {Int(stat::kCollectiveSequence, step),
                                          Int(stat::kCollectiveBytes, 8 << 20)};
    const int64_t ready = now + ReadyUs(rank, step);
    if (!records_ends) {
      return job.Add(LineKind::kNccl, ready, 0, "AllReduce",
                     {stats[0], Int(stat::kCommunicator, 1), Text(stat::kCollective, "AllReduce")});
    }
    job.Add(LineKind::kStream, now + gc_us(rank, step), work_us(rank, step), "gemm");
    const int64_t done = now + GroupDoneUs(rank, step);
    if (records_group) AddKernelCall(job, ready, done, "AllReduce", 2 + rank / group_size, stats);
    AddKernelCall(job, done, now + StepUs(step), "AllReduce", 1, stats);
  }

  // Without what only says where GPU time goes.
  Report Run() const {
    MadeJob job;
    AddTo(job);
    Report report = job.View({"summary"});
    std::erase_if(report.findings, [](const Finding& finding) {
      return finding.kind == "exposed_communication" || finding.kind == "gpu_idle";
    });
    return report;
  }
};

}  // namespace planetrace::report
