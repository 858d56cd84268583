#include "server/convert/gpu_events.h"

#include <cstring>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "proto/xplane/vocabulary.h"
#include "server/convert/gpu_details.h"
#include "server/convert/host_events.h"
#include "server/stacks/record_parts.h"

namespace planetrace {
namespace {

constexpr size_t kMaxWaitingEvents = 1 << 17;
constexpr int64_t kRetryNs = 50 * kNsPerMs;
constexpr size_t kMaxGpuNameBytes = 16 << 20;
constexpr size_t kMaxGpuIds = 1 << 16;  // Of contexts and threads that are remembered.
constexpr uint32_t kMaxDevices = 256;
constexpr Selection kNeedsCupti{.tracers = Selection::kCupti};

// "cudaLaunchKernel_v7000" has the runtime's release in it. "cuMemAlloc_v2" is a real name.
std::string CallName(absl::string_view name) {
  const size_t mark = name.rfind("_v");
  const absl::string_view digits = mark == absl::string_view::npos ? "" : name.substr(mark + 2);
  const bool has_release =
      digits.size() >= 4 && std::all_of(digits.begin(), digits.end(), absl::ascii_isdigit);
  return std::string(has_release ? name.substr(0, mark) : name);
}

bool LaunchesWork(absl::string_view call) {
  return absl::StrContains(call, "Launch") || absl::StrContains(call, "Memcpy") ||
         absl::StrContains(call, "Memset");
}

template <typename Map>
Map& WithRoom(Map& map) {
  if (map.size() >= kMaxGpuIds) map.clear();
  return map;
}

}  // namespace

GpuEvents::GpuEvents(PlaneOutput& output, NameTable& names, const ThreadNames& thread_names,
                     const StreamNames& stream_names, const std::filesystem::path& scratch_folder)
    : output_(output),
      names_(names),
      thread_names_(thread_names),
      stream_names_(stream_names),
      history_(scratch_folder),
      clock_(output.scale, output.now_ns),
      launches_(scratch_folder),
      calls_(output, kHostPlane) {}

void GpuEvents::SetSelections(const std::vector<Selection>& selections) {
  views_.remove_if(
      [&](const View& view) { return !absl::c_linear_search(selections, view.selection); });
  for (const Selection selection : selections) {
    if (absl::c_none_of(views_, [&](const View& view) { return view.selection == selection; })) {
      views_.emplace_back(history_, selection);
    }
  }
}

template <typename Record>
bool GpuEvents::Read(absl::string_view bytes, Named<Record>& named) {
  Record& record = named.record;
  if (!TakePart(bytes, record) || record.name_size > bytes.size()) return false;
  if (const auto known = names_by_id_.find(record.name_id); known != names_by_id_.end()) {
    named.name = known->second;
    return true;
  }
  const std::optional<absl::string_view> text =
      record.name_id != 0 ? names_.Find(record.name_id) : bytes.substr(0, record.name_size);
  if (!text) return false;
  if (name_bytes_ > kMaxGpuNameBytes) {
    names_by_id_.clear();
    names_by_text_.clear();
    name_bytes_ = 0;
  }
  Name& name = record.name_id != 0 ? names_by_id_[record.name_id] : names_by_text_[*text];
  if (name == nullptr) {
    name = std::make_shared<std::string>(
        record.head.type == abi::RecordType::kApiCall ? CallName(*text) : Demangle(*text));
    name_bytes_ += sizeof(std::string) * 3 + text->size() + name->size();
  }
  named.name = name;
  return true;
}

bool GpuEvents::Add(abi::RecordType type, absl::string_view record) {
  if (type == abi::RecordType::kApiCall) {
    Named<abi::ApiCall> call{};
    if (!Read(record, call)) return false;
    this_round_.calls.push_back(std::move(call));
  } else if (type == abi::RecordType::kGpuActivity) {
    Named<abi::GpuActivity> work{};
    if (!Read(record, work)) return false;
    if (work.record.kind < abi::GpuKind::kKernel || work.record.kind > abi::GpuKind::kQueued) {
      output_.Count(Irregularity::kUnknownRecord, kNeedsCupti, std::nullopt);
    } else {
      this_round_.work.push_back(std::move(work));
    }
  } else if (type == abi::RecordType::kGpuDevice) {
    Named<abi::GpuDevice> device{};
    if (!Read(record, device)) return false;
    if (device.record.id < kMaxDevices) Describe(device);
  } else {
    Named<abi::GpuContext> context{};
    if (!Read(record, context)) return false;
    WithRoom(device_of_context_)[context.record.id] = context.record.device;
    if (first_device_ == abi::kNoId) first_device_ = context.record.device;
  }
  return true;
}

void GpuEvents::AddClockPair(const abi::RecordHead& head, uint64_t cupti_time) {
  if (clock_.AddPair(head.ticks, cupti_time)) {
    output_.Count(Irregularity::kClockStep, kNeedsCupti, std::nullopt);
  }
  if ((head.depth & abi::kTracedFromCudaStart) != 0) is_traced_from_start_ = true;
}

void GpuEvents::Describe(const Named<abi::GpuDevice>& device) {
  const uint32_t id = device.record.id;
  if (device.record.is_visible != 0) visible_devices_.insert(id);
  // A card that the process cannot see may share its number with one that it can.
  if (device.record.is_visible == 0 && devices_[id].description) return;
  devices_[id].description = device;
  for (View& view : views_) PlaneOf(view, id).Describe(device.record, *device.name);
}

DevicePlane& GpuEvents::PlaneOf(View& view, uint32_t device) {
  const auto [entry, is_new] =
      view.planes.try_emplace(device, device, output_, view.selection, stream_names_);
  if (!is_new) return entry->second;
  if (const auto& description = devices_[device].description) {
    entry->second.Describe(description->record, *description->name);
  }
  return entry->second;
}

std::optional<Span> GpuEvents::SpanOf(uint64_t start, uint64_t end) {
  const std::optional<Span> span = clock_.Convert(start, end, output_.now_ns);
  if (!span) output_.Count(Irregularity::kOffClock, kNeedsCupti, std::nullopt);
  return span;
}

void GpuEvents::AddHostRow(uint32_t thread_id, LineKind kind, Span span, const std::string& name,
                           std::span<const NamedStat> stats) {
  calls_.Place(calls_.RunOf(thread_id, kind), calls_.MakeRow(name, stats), span, kNeedsCupti);
  if (calls_.IsFull()) FlushCalls();
}

void GpuEvents::AddCall(const Named<abi::ApiCall>& call, uint32_t device) {
  const abi::ApiCall& record = call.record;
  const std::optional<Span> span = SpanOf(record.head.ticks, record.end_ns);
  if (!span) return;
  const Launch launch = launches_.Add(record, *call.name, *span);

  NamedStat stats[4] = {{stat::kCorrelationId, StatValue::Int(record.correlation)}};
  size_t count = 1;
  if (device != abi::kNoId || LaunchesWork(*call.name)) {
    // Work that has not been reported yet most likely goes where the thread's last work went.
    const auto last = device_of_thread_.find(record.thread_id);
    if (device == abi::kNoId)
      device = last != device_of_thread_.end() ? last->second : first_device_;
    if (device < kMaxDevices) stats[count++] = {stat::kDeviceId, StatValue::Int(device)};

    if (const ScopeHistory::Context step = history_.StepAt(launch.time_ns); step != step_) {
      ScopeHistory::Stack stack;
      step_thread_ = step != 0 && history_.Load(step, stack) ? stack.scopes[0].thread_id : 0;
      step_ = step;
    }
    // XProf finds the step of a launch on another thread only by a flow.
    if (step_thread_ != 0 && step_thread_ != record.thread_id) {
      stats[count++] = {stat::kConsumerType, StatValue::Int(kGenericFlow)};
      stats[count++] = {stat::kConsumerId, StatValue::Uint(FlowOfStep(step_))};
    }
  }
  AddHostRow(record.thread_id, LineKind::kCudaApi, *span, *call.name, {stats, count});
}

// kNoId if it is unknown.
uint32_t GpuEvents::DeviceOf(const abi::GpuActivity& work, bool is_last_try) const {
  if (work.device < kMaxDevices) return work.device;
  const auto known = device_of_context_.find(work.context);
  if (known != device_of_context_.end() && known->second < kMaxDevices) return known->second;
  return is_last_try && visible_devices_.size() == 1 ? *visible_devices_.begin() : abi::kNoId;
}

void GpuEvents::AddToDevice(const Named<abi::GpuActivity>& work, uint32_t device, Span span,
                            const std::optional<Launch>& launch) {
  abi::GpuActivity record = work.record;
  if (!is_traced_from_start_) {
    devices_[device].unseen.Add(record, *work.name, span,
                                launch ? launch->return_ns : span.start_ns);
  }
  if (record.kind == abi::GpuKind::kQueued) return;
  // NCCL reports neither a graph's kernels, which share one launch, nor its symmetric ones.
  const bool is_nccl = absl::StartsWith(*work.name, "nccl");
  const bool is_collective =
      is_nccl && record.graph == 0 && !absl::StartsWith(*work.name, "ncclSym");
  const bool is_work = record.kind <= abi::GpuKind::kMemset;
  if (launch && is_work) WithRoom(device_of_thread_)[launch->thread_id] = device;
  // Readers would follow a wrong id to another launch.
  if (!launch && record.graph != 0) record.correlation = abi::kNoId;

  bool is_joined = false;  // The same in every view.
  bool lacks_collective = false;
  for (View& view : views_) {
    is_joined = launch && view.cause.Find(launch->thread_id, launch->time_ns,
                                          is_collective ? absl::string_view(*work.name) : "");
    if (view.selection.Has(Selection::kNccl)) lacks_collective = !view.cause.has_collective();
    PlaneOf(view, device).Add(record, *work.name, span, is_joined ? &view.cause : nullptr);
  }
  if (is_work && !is_joined) output_.Count(Irregularity::kUnjoined, kNeedsCupti, span);
  if (is_work && is_joined && is_nccl && lacks_collective) {
    output_.Count(Irregularity::kUnidentifiedCollective,
                  {.tracers = Selection::kCupti | Selection::kNccl}, span);
  }
}

bool GpuEvents::TryToAdd(const Named<abi::GpuActivity>& work, bool is_last_try) {
  const abi::GpuActivity& record = work.record;
  const uint32_t device = DeviceOf(record, is_last_try);
  const std::optional<Launch> launch = launches_.Find(record);
  const bool has_device = device != abi::kNoId;
  if (!is_last_try && !(launch && has_device && devices_[device].description)) return false;

  const std::optional<Span> span = SpanOf(record.head.ticks, record.end_ns);
  if (!span) return true;
  if (has_device) {
    AddToDevice(work, device, *span, launch);
  } else if (record.kind != abi::GpuKind::kQueued) {
    // On any GPU's plane it would be a guess. It goes beside the thread that asked for it.
    output_.Count(Irregularity::kWithoutDevice, kNeedsCupti, span);
    AddHostRow(launch ? launch->thread_id : 0, LineKind::kRanges, *span, *work.name, {});
  }
  return true;
}

void GpuEvents::RetryWaiting() {
  std::erase_if(waiting_, [this](const auto& work) { return TryToAdd(work, false); });
  next_retry_ns_ = output_.now_ns + kRetryNs;
}

void GpuEvents::Convert(Round& round) {
  absl::flat_hash_map<uint32_t, uint32_t> device_of_launch;
  if (!round.calls.empty()) device_of_launch.reserve(round.work.size());
  for (const auto& [record, name] : round.work) {
    if (!round.calls.empty() && record.kind <= abi::GpuKind::kMemset) {
      device_of_launch[record.correlation] = record.device;
    }
    // Work names its context too, in case the context's own record is lost.
    if (record.kind <= abi::GpuKind::kMemset && record.device < kMaxDevices) {
      WithRoom(device_of_context_).try_emplace(record.context, record.device);
    }
  }
  for (const Named<abi::ApiCall>& call : round.calls) {
    const auto found = device_of_launch.find(call.record.correlation);
    AddCall(call, found == device_of_launch.end() ? abi::kNoId : found->second);
  }
  if (output_.now_ns >= next_retry_ns_ || waiting_.size() + round.work.size() > kMaxWaitingEvents) {
    RetryWaiting();
  }
  for (Named<abi::GpuActivity>& work : round.work) {
    const abi::GpuActivity& record = work.record;
    if (record.kind == abi::GpuKind::kOverhead) {
      if (const auto span = SpanOf(record.head.ticks, record.end_ns)) {
        AddHostRow(record.other, LineKind::kOverhead, *span, *work.name, {});
      }
    } else if (!TryToAdd(work, false)) {
      waiting_.push_back(std::move(work));
    }
  }
  for (; waiting_.size() > kMaxWaitingEvents; waiting_.pop_front())
    TryToAdd(waiting_.front(), true);
  round.calls.clear();
  round.work.clear();
}

void GpuEvents::EndRound() {
  Convert(last_round_);
  std::swap(last_round_, this_round_);
}

void GpuEvents::FlushCalls() {
  if (calls_.row_count() == 0) return;
  thread_names_.Apply(calls_.chunk());
  output_.Deliver(calls_.Finish());
}

void GpuEvents::Flush() {
  FlushCalls();
  for (View& view : views_) {
    for (auto& [id, plane] : view.planes) plane.Flush();
  }
}

void GpuEvents::Settle(int64_t until_ns) {
  std::erase_if(waiting_, [&](const Named<abi::GpuActivity>& work) {
    const auto span = clock_.Convert(work.record.head.ticks, work.record.end_ns, output_.now_ns);
    return TryToAdd(work, /*is_last_try=*/!span || span->start_ns <= until_ns);
  });
}

std::vector<ConvertedChunk> GpuEvents::ShowUnseenWork(Selection selection, Window window) {
  std::vector<ConvertedChunk> chunks;
  for (View& view : views_) {
    if (view.selection != selection) continue;
    for (const auto& [id, device] : devices_) {
      const std::optional<UnseenWork::Backlog> backlog = device.unseen.Find();
      if (!backlog || backlog->end_ns <= window.start_ns) continue;
      chunks.push_back(PlaneOf(view, id).ShowUnseenWork(*backlog, window));
    }
  }
  return chunks;
}

}  // namespace planetrace
