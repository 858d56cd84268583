#include "server/convert/process_converter.h"

#include <cstring>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "server/convert/collectives.h"

namespace planetrace {

ProcessConverter::ProcessConverter(PlaneOutput& output, std::span<const char> untrusted_names,
                                   std::filesystem::path scratch_folder, FileSource files)
    : output_(output),
      scratch_folder_(std::move(scratch_folder)),
      names_(untrusted_names),
      host_(output, names_, thread_names_),
      samples_(output, thread_names_, std::move(files)) {}

void ProcessConverter::SetSelections(std::span<const Selection> selections) {
  host_.SetSelections(selections);
  gpu_selections_.clear();
  for (const Selection selection : selections) {
    if (selection.Has(Selection::kCupti) && !absl::c_linear_search(gpu_selections_, selection)) {
      gpu_selections_.push_back(selection);
    }
  }
  if (gpu_ == nullptr) return;
  if (!gpu_selections_.empty()) return gpu_->SetSelections(gpu_selections_);
  host_.KeepHistory(nullptr);
  gpu_.reset();
}

// Null while nobody wants device events. The joins take memory and slow down every scope.
GpuEvents* ProcessConverter::Gpu() {
  if (gpu_ == nullptr && !gpu_selections_.empty()) {
    gpu_ =
        std::make_unique<GpuEvents>(output_, names_, thread_names_, stream_names_, scratch_folder_);
    gpu_->SetSelections(gpu_selections_);
    host_.KeepHistory(&gpu_->history());
  }
  return gpu_.get();
}

void ProcessConverter::NameStream(uint32_t stream, absl::string_view name) {
  constexpr size_t kMaxStreams = 1 << 16;
  constexpr size_t kMaxNameBytes = 256;
  if (stream_names_.size() >= kMaxStreams) stream_names_.clear();
  stream_names_[stream] = std::string(name.substr(0, kMaxNameBytes));
}

void ProcessConverter::NoteTracerStop(uint64_t source, int64_t time_ns) {
  constexpr size_t kMaxPendingStops = 1024;  // Only a job that writes nonsense has more.
  if (source == 0 || source >= abi::kSources || tracer_stops_.size() == kMaxPendingStops) return;
  tracer_stops_.push_back({static_cast<abi::Source>(source), time_ns, round_});
}

bool ProcessConverter::AddWide(HostEvents::Thread& thread, const abi::RecordHead& head,
                               absl::string_view record) {
  using abi::RecordType;
  if (head.type >= RecordType::kApiCall && head.type <= RecordType::kGpuContext) {
    return Gpu() == nullptr || gpu_->Add(head.type, record);
  }
  if (head.type > RecordType::kTracerStopped) {
    output_.Count(Irregularity::kUnknownRecord, {}, std::nullopt);
    return record.size() == abi::Padded(record.size());
  }
  if (!wide_.Parse(record, names_)) return false;
  const int64_t time_ns = output_.scale.NsOf(head.ticks);
  const auto id = static_cast<uint32_t>(wide_.id);
  switch (head.type) {
    case RecordType::kWideBegin:
      host_.Begin(thread, head, time_ns, wide_);
      break;
    case RecordType::kWideEnd:
      host_.End(thread, head, time_ns, wide_.stats);
      break;
    case RecordType::kInstant:
      host_.Instant(thread, head.track, time_ns, wide_);
      break;
    case RecordType::kCounter:
      host_.Counter(time_ns, wide_);
      break;
    case RecordType::kRangeStart:
      if (abi::SourceOf(head.track) == abi::Source::kTraining) {
        host_.StartTrainingRange(head.track, time_ns, wide_);
        break;
      }
      host_.StartRange(thread, LineKind::kRanges, Selection::BitOf(head.track), time_ns, wide_);
      break;
    case RecordType::kRangeEnd:
      host_.EndRange(wide_.id, ReadRangeEnd(head, wide_.id, time_ns));
      break;
    case RecordType::kScopeToRange:
      host_.ScopeToRange(thread, head, time_ns, wide_.id);
      break;
    case RecordType::kThreadName:
      thread_names_.Set(id, wide_.full_name, head.depth != 0);
      break;
    case RecordType::kStreamName:
      NameStream(id, wide_.full_name);
      break;
    case RecordType::kCollective:
      AddCollective(head, wide_, thread, host_, gpu_ ? &gpu_->history() : nullptr, output_);
      break;
    case RecordType::kTracerStopped:
      NoteTracerStop(wide_.id, time_ns);
      break;
    default:
      if (Gpu() != nullptr) gpu_->AddClockPair(head, wide_.id);
  }
  return true;
}

absl::Status ProcessConverter::Add(uint32_t writer, uint32_t thread_id, absl::string_view records) {
  HostEvents::Thread& thread = host_.ThreadOf(writer, thread_id);
  const TickScale scale = output_.scale;
  abi::RecordHead head{};
  while (!records.empty()) {
    size_t size = sizeof head;
    bool is_sound = records.size() >= size;
    if (is_sound) memcpy(&head, records.data(), size);
    if (!is_sound || static_cast<uint32_t>(head.track) >= abi::kTracks) {
      is_sound = false;
    } else if (head.type == abi::RecordType::kBegin) {
      is_sound = host_.Begin(thread, head, scale.NsOf(head.ticks));
    } else if (head.type == abi::RecordType::kEnd) {
      host_.End(thread, head, scale.NsOf(head.ticks));
    } else if (head.type == abi::RecordType::kGap) {
      host_.Gap(thread, head, scale.NsOf(head.ticks));
    } else if (abi::IsShort(head.type)) {
      // Zeros are no record of any agent's.
      is_sound = head.type != abi::RecordType{};
      if (is_sound) output_.Count(Irregularity::kUnknownRecord, {}, std::nullopt);
    } else {
      size = head.value;
      const absl::string_view record = records.substr(0, size);
      is_sound = size >= sizeof head && size == record.size() &&
                 (SampleEvents::Takes(head.type) ? samples_.Add(writer, head, record)
                                                 : AddWide(thread, head, record));
      if (host_.IsFull()) host_.Flush();
    }
    if (!is_sound) [[unlikely]] {
      return absl::DataLossError(
          absl::StrCat("a malformed record of type ", static_cast<int>(head.type)));
    }
    records.remove_prefix(size);
  }
  if (head.ticks != 0) last_ns_of_writer_[writer] = scale.NsOf(head.ticks);
  if (host_.IsFull()) host_.Flush();
  return absl::OkStatus();
}

void ProcessConverter::EndWriter(uint32_t writer) {
  const auto last = last_ns_of_writer_.extract(writer);
  host_.EndThread(writer, last ? last.mapped() : output_.now_ns);
}

void ProcessConverter::ForgetNames(uint32_t period) {
  names_.Forget(period);
  host_.ForgetNameIds();
  if (gpu_) gpu_->ForgetNameIds();
}

void ProcessConverter::EndRound() {
  std::erase_if(tracer_stops_, [this](const TracerStop& stop) {
    if (stop.round < round_) host_.EndSource(stop.source, stop.time_ns);
    return stop.round < round_;
  });
  ++round_;
  if (gpu_) gpu_->EndRound();
}

void ProcessConverter::Flush() {
  host_.Flush();
  samples_.FlushIfOld();
  if (gpu_) gpu_->Flush();
}

void ProcessConverter::Settle(int64_t until_ns) {
  if (gpu_) gpu_->Settle(until_ns);
  samples_.Flush();
  Flush();
}

void ProcessConverter::Finish(int64_t time_ns) {
  EndRound();
  EndRound();
  host_.Finish(time_ns);
  Settle(kNeverNs);
}

std::vector<ConvertedChunk> ProcessConverter::UnseenGpuWork(Selection selection, Window window) {
  return gpu_ ? gpu_->ShowUnseenWork(selection, window) : std::vector<ConvertedChunk>();
}

}  // namespace planetrace
