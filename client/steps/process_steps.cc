#include "client/steps/process_steps.h"

#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr size_t kMaxPendingCudaCalls = 4096;

}  // namespace

ProcessSteps::ProcessSteps(int64_t zero_ns, int64_t pid, size_t max_steps, analysis::Names& names,
                           analysis::MemoryBudget& budget)
    : zero_ns_(zero_ns),
      analysis_({.time_base = TimeBase(zero_ns), .main_thread = pid, .max_kept = max_steps}, names,
                budget) {}

void ProcessSteps::Add(const Chunk& chunk) {
  for (const Run& run : chunk.runs) {
    if (run.rows.empty()) continue;
    const LineKind kind = run.line.kind;
    if (kind == LineKind::kCudaApi || kind == LineKind::kStream) FollowGpu(chunk, run);
    if (kind == LineKind::kPhases) has_phases_ = true;
    if (kind == LineKind::kPhases || kind == LineKind::kScopes || kind == LineKind::kNvtx ||
        kind == LineKind::kTorch || kind == LineKind::kStream) {
      ++activity_;
    }
  }
  // The analysis would move the steps to when their GPU work ran, and the host's times are wanted.
  if (analysis::IsDevicePlaneName(chunk.plane_name)) return;
  analysis_.AddChunk(chunk);
  is_analyzed_ = false;
}

void ProcessSteps::FollowGpu(const Chunk& chunk, const Run& run) {
  const Row& last = run.rows.back();
  const std::optional<StatValue> correlation = chunk.FindStat(last, stat::kCorrelationId);
  if (!correlation) return;
  uses_gpu_ = true;
  if (run.line.kind == LineKind::kStream) {
    last_run_correlation_ = std::max(last_run_correlation_, correlation->AsInt());
  } else if (pending_calls_.size() < kMaxPendingCudaCalls) {
    pending_calls_.push_back({run.line.timestamp_ns + last.start_ps / 1000, correlation->AsInt()});
  }
  while (!pending_calls_.empty() && pending_calls_.front().correlation <= last_run_correlation_) {
    gpu_done_until_ns_ = std::max(gpu_done_until_ns_, pending_calls_.front().time_ns);
    pending_calls_.pop_front();
  }
}

void ProcessSteps::Analyze() {
  if (std::exchange(is_analyzed_, true)) return;
  const analysis::ProcessSummary summary = analysis::ProcessAnalysis(analysis_).Finish();
  list_ = {.origin = summary.step_origin, .has_local_numbers = summary.step_numbers_are_local};
  for (const analysis::Step& step : summary.steps) {
    list_.steps.push_back(
        {step.number, zero_ns_ + step.start_ps / 1000, zero_ns_ + step.end_ps / 1000, step.thread});
  }
  has_ended_a_cut_step_ = summary.cut_step_ps > 0;
}

}  // namespace planetrace
