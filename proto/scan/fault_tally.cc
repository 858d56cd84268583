#include "proto/scan/fault_tally.h"

#include "proto/stream/event_stream.h"
#include "proto/xplane/faults.h"

namespace planetrace::report {

void FaultTally::BeginStream(int host, std::string label, analysis::Interval selected) {
  ++stream_;
  host_ = host;
  label_ = std::move(label);
  selected_ = selected;
}

void FaultTally::Add(const Event& event) {
  if (event.end_ps() < selected_.start_ps || event.start_ps >= selected_.end_ps) return;
  const auto text_of = [&](absl::string_view key) {
    return std::string(event.FindStat(key).value_or(StatValue()).text);
  };
  Kind kind{host_, event.name(), text_of(fault::kSource), text_of(fault::kReason)};
  if (const auto xid = event.FindStat(fault::kXidNumber)) kind.xid = xid->AsInt();
  if (sums_.size() == kMaxKinds && !sums_.contains(kind)) {
    overflowed_ = true;
    return;
  }
  Sum& sum = sums_[std::move(kind)];
  if (std::exchange(sum.stream, stream_) != stream_) {
    sum.in_stream = {};
    if (!label_.empty() && sum.processes++ == 0) sum.first_process = label_;
  }
  if (const auto count = event.FindStat(fault::kCount)) {
    sum.in_stream.count += count->bits;
  } else if (sum.in_stream.count == 0 || !event.FindStat(fault::kContinued)) {
    ++sum.in_stream.count;
  }
  sum.in_stream.lasted_ps += selected_.OverlapPs(event.start_ps, event.end_ps());
  sum.amount = {std::max(sum.amount.count, sum.in_stream.count),
                std::max(sum.amount.lasted_ps, sum.in_stream.lasted_ps)};
  sum.first_ps = std::min(sum.first_ps, std::max(event.start_ps, selected_.start_ps));
  sum.concerns_job |= event.FindStat(fault::kGpuInUse).value_or(StatValue::Int(1)).AsInt() != 0;
}

void FaultTally::AddOfProcess(Kind kind, const Sum& own) {
  if (sums_.size() == kMaxKinds && !sums_.contains(kind)) {
    overflowed_ = true;
    return;
  }
  Sum& sum = sums_[std::move(kind)];
  if (sum.processes++ == 0) sum.first_process = own.first_process;
  sum.amount = {std::max(sum.amount.count, own.amount.count),
                std::max(sum.amount.lasted_ps, own.amount.lasted_ps)};
  sum.first_ps = std::min(sum.first_ps, own.first_ps);
  sum.concerns_job |= own.concerns_job;
}

void FaultTally::Merge(const FaultTally& later) {
  for (const auto& [kind, own] : later.sums_) {
    AddOfProcess(kind, own);
    if (const auto sum = sums_.find(kind); sum != sums_.end()) {
      sum->second.processes += own.processes - 1;
    }
  }
  overflowed_ = overflowed_ || later.overflowed_;
}

}  // namespace planetrace::report
