#include "server/convert/process_converter.h"

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace planetrace {
namespace {

// Works a collective's lead out again from the exact ticks, where the agent sent those.
void SharpenLead(const abi::RecordHead& head, WideRecord& record) {
  if (record.stats.empty() || record.stats.back().key != abi::kLaunchTicksKey) return;
  auto launch = std::bit_cast<abi::CollectiveLaunch>(record.id);
  const uint64_t lead = ((head.ticks - record.stats.back().value.bits) >> abi::kLeadShift) + 1;
  launch.lead = static_cast<uint32_t>(std::min<uint64_t>(lead, UINT32_MAX));
  record.id = std::bit_cast<uint64_t>(launch);
  record.stats.pop_back();
}

}  // namespace

ProcessConverter::ProcessConverter(const PlaneOutput& output, std::span<const char> untrusted_names,
                                   std::filesystem::path scratch_folder)
    : output_(output),
      scratch_folder_(std::move(scratch_folder)),
      names_(untrusted_names),
      host_(output, names_, thread_names_) {}

GpuEvents& ProcessConverter::Gpu() {
  if (gpu_ == nullptr) {
    gpu_ = std::make_unique<GpuEvents>(output_, names_, thread_names_, scratch_folder_);
    host_.KeepHistory(gpu_->history());
  }
  return *gpu_;
}

bool ProcessConverter::AddWide(HostEvents::Thread& thread, const abi::RecordHead& head,
                               absl::string_view record) {
  using abi::RecordType;
  if (head.type >= RecordType::kApiCall && head.type <= RecordType::kGpuContext) {
    return Gpu().Add(head.type, record);
  }
  if (head.type > RecordType::kScopeToRange) {
    ++unknown_records_;
    return record.size() == abi::Padded(record.size());
  }
  if (!wide_.Parse(record, names_)) return false;
  const int64_t time_ps = output_.clock.PsOfTicks(head.ticks);
  const auto id = static_cast<uint32_t>(wide_.id);
  switch (head.type) {
    case RecordType::kWideBegin:
      host_.Begin(thread, head, time_ps, wide_);
      break;
    case RecordType::kWideEnd:
      host_.End(thread, head, time_ps, wide_.stats);
      break;
    case RecordType::kInstant:
      host_.Instant(thread, head.track, time_ps, wide_);
      break;
    case RecordType::kCounter:
      host_.Counter(time_ps, wide_);
      break;
    case RecordType::kRangeStart:
      host_.StartRange(thread, time_ps, wide_);
      break;
    case RecordType::kRangeEnd:
      host_.EndRange(wide_.id, time_ps);
      break;
    case RecordType::kScopeToRange:
      host_.ScopeToRange(thread, head, time_ps, wide_.id);
      break;
    case RecordType::kThreadName:
      thread_names_.Set(id, wide_.full_name, head.depth != 0);
      break;
    case RecordType::kStreamName:
      Gpu().NameStream(id, wide_.full_name);
      break;
    case RecordType::kCollective:
      SharpenLead(head, wide_);
      host_.Collective(thread, head, wide_);
      break;
    default:
      Gpu().AddClockPair(head, wide_.id);
  }
  return true;
}

absl::Status ProcessConverter::Add(uint32_t writer, uint32_t thread_id, absl::string_view records) {
  HostEvents::Thread& thread = host_.ThreadOf(writer, thread_id);
  const CaptureClock clock = output_.clock;
  abi::RecordHead head{};
  while (!records.empty()) {
    size_t size = sizeof head;
    bool is_sound = records.size() >= size;
    if (is_sound) memcpy(&head, records.data(), size);
    if (!is_sound || static_cast<uint32_t>(head.track) >= abi::kTracks) {
      is_sound = false;
    } else if (head.type == abi::RecordType::kBegin) {
      is_sound = host_.Begin(thread, head, clock.PsOfTicks(head.ticks));
    } else if (head.type == abi::RecordType::kEnd) {
      host_.End(thread, head, clock.PsOfTicks(head.ticks));
    } else if (head.type == abi::RecordType::kGap) {
      host_.Gap(thread, head, clock.PsOfTicks(head.ticks));
    } else if (abi::IsShort(head.type)) {
      // Zeros are no record of any agent's.
      is_sound = head.type != abi::RecordType{};
      if (is_sound) ++unknown_records_;
    } else {
      size = head.value;
      is_sound = size >= sizeof head && size <= records.size() &&
                 AddWide(thread, head, {records.data(), size});
      if (host_.IsFull()) host_.Flush();
    }
    if (!is_sound) [[unlikely]] {
      return absl::DataLossError(
          absl::StrCat("a malformed record of type ", static_cast<int>(head.type)));
    }
    records.remove_prefix(size);
  }
  if (head.ticks != 0) last_ps_of_writer_[writer] = clock.PsOfTicks(head.ticks);
  if (host_.IsFull()) host_.Flush();
  return absl::OkStatus();
}

void ProcessConverter::EndWriter(uint32_t writer) {
  const auto last = last_ps_of_writer_.extract(writer);
  host_.EndThread(writer, last ? last.mapped() : output_.clock.NowPs());
}

GpuCounts ProcessConverter::gpu_counts() const {
  GpuCounts counts = gpu_ ? gpu_->counts() : GpuCounts();
  counts.unknown_records += unknown_records_;
  return counts;
}

void ProcessConverter::EndRound() {
  if (gpu_) gpu_->EndRound();
}

void ProcessConverter::Flush() {
  host_.Flush();
  if (gpu_) gpu_->Flush();
}

void ProcessConverter::Finish(int64_t time_ps) {
  if (gpu_) gpu_->Finish();
  host_.Finish(time_ps);
}

}  // namespace planetrace
