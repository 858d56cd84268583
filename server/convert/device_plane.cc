#include "server/convert/device_plane.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/text.h"
#include "proto/xplane/vocabulary.h"
#include "server/convert/gpu_details.h"

namespace planetrace {
namespace {

// An event's name, and what a stream's name calls such events. Kernels come first.
constexpr std::pair<absl::string_view, absl::string_view> kStreamContents[] = {
    {"", "Kernel"},
    {"MemcpyHToD", "MemcpyH2D"},
    {"MemcpyDToH", "MemcpyD2H"},
    {"MemcpyDToD", "MemcpyD2D"},
    {"MemcpyP2P", "MemcpyP2P"},
    {"Memset", "Memset"}};
constexpr size_t kMaxNamedStreams = 1 << 16;

uint32_t ContentBit(abi::GpuKind kind, absl::string_view name) {
  if (kind == abi::GpuKind::kKernel) return 1;
  for (size_t i = 1; i < std::size(kStreamContents); ++i) {
    if (name == kStreamContents[i].first) return 1U << i;
  }
  return 0;
}

}  // namespace

DevicePlane::DevicePlane(uint32_t id, PlaneOutput& output, Selection selection,
                         const StreamNames& stream_names)
    : output_(output),
      selection_(selection),
      stream_names_(stream_names),
      builder_(output, absl::StrCat(kGpuPlanePrefix, id), id) {}

void DevicePlane::Describe(const abi::GpuDevice& device, absl::string_view name) {
  device_ = device;
  device_name_ = std::string(name);
  is_described_ = true;
}

Stat DevicePlane::DetailsStat(const abi::GpuActivity& work) {
  abi::GpuActivity shape = work;
  shape.address = shape.graph_node = shape.graph = 0;
  constexpr size_t kFrom = offsetof(abi::GpuActivity, kind);
  const absl::string_view key(reinterpret_cast<const char*>(&shape) + kFrom, sizeof shape - kFrom);
  if (const auto found = details_.find(key); found != details_.end()) return found->second;
  return details_[key] =
             builder_.StatOf({DetailsKey(work.kind), StatValue::Text(DetailsOf(work, device_))});
}

void DevicePlane::UseCause(const LaunchCause* cause) {
  const uint64_t version = cause != nullptr ? cause->version() : 0;
  if (std::exchange(cause_version_, version) == version) return;
  cause_stats_.clear();
  op_stat_.reset();
  if (cause == nullptr) return;
  for (const NamedStat& stat : cause->stats()) cause_stats_.push_back(builder_.StatOf(stat));
  if (!cause->op().empty()) op_stat_ = builder_.StatOf({stat::kTfOp, StatValue::Text(cause->op())});
}

// All the nodes of a graph, and all the kernels of a compiled region, have the same scopes. Only
// their own names tell them apart.
Stat DevicePlane::OpStat(const abi::GpuActivity& work, absl::string_view name,
                         const LaunchCause* cause) {
  if (op_stat_ && work.graph == 0 && !cause->is_compiled_region()) return *op_stat_;
  const auto [entry, is_new] =
      own_ops_.try_emplace({builder_.TypeOf(name), op_stat_ ? op_stat_->bits + 1 : 0});
  if (is_new) {
    const std::string op = OwnOpOf(work.kind, name, op_stat_ ? absl::string_view(cause->op()) : "");
    entry->second = builder_.StatOf({stat::kTfOp, StatValue::Text(op)});
  }
  return entry->second;
}

void DevicePlane::Add(const abi::GpuActivity& work, absl::string_view name, Span span,
                      const LaunchCause* cause) {
  const auto add = [this](absl::string_view key, StatValue value) {
    stats_.push_back(builder_.StatOf({key, value}));
  };
  // XProf takes any device event with a correlation id or an op for work, which a wait is not.
  const bool runs_on_stream = work.kind <= abi::GpuKind::kMemset;
  LineKind line_kind = LineKind::kStream;
  stats_.clear();
  if (runs_on_stream) {
    if (kinds_on_stream_.size() == kMaxNamedStreams) kinds_on_stream_.clear();
    kinds_on_stream_[work.stream] |= ContentBit(work.kind, name);
    if (work.correlation != abi::kNoId) add(stat::kCorrelationId, StatValue::Int(work.correlation));
    add(stat::kContextId, StatValue::Text(absl::StrCat("$$", work.context)));
  } else if (work.kind == abi::GpuKind::kWait) {
    line_kind = LineKind::kWaits;
  } else {
    line_kind = LineKind::kMemory;
    add("addr", StatValue::Uint(work.address));
  }
  if (!DetailsKey(work.kind).empty()) stats_.push_back(DetailsStat(work));
  if (work.graph != 0) {
    add(stat::kGraphId, StatValue::Uint(work.graph));
    add(stat::kGraphNodeId, StatValue::Uint(work.graph_node));
  }
  UseCause(cause);
  if (runs_on_stream) stats_.push_back(OpStat(work, name, cause));
  stats_.insert(stats_.end(), cause_stats_.begin(), cause_stats_.end());

  Row row = builder_.MakeRow(builder_.TypeOf(name), stats_);
  if (work.end_ns == 0) builder_.MarkCut(row, kCutAtExit);
  const uint32_t run = builder_.RunOf(line_kind == LineKind::kMemory ? 0 : work.stream, line_kind);
  builder_.Place(run, row, span, {.tracers = Selection::kCupti});
  if (builder_.IsFull()) Flush();
}

ConvertedChunk DevicePlane::ShowUnseenWork(const UnseenWork::Backlog& backlog, Window window) {
  Flush();
  const NamedStat op{stat::kTfOp, StatValue::Text("launched_before_the_capture:unknown_work")};
  const Row row = builder_.MakeRow("Work launched before the capture", {&op, 1});
  // It begins just before the window, which then marks it as cut.
  builder_.Place(builder_.RunOf(backlog.stream, LineKind::kStream), row,
                 {window.start_ns - 1, backlog.end_ns}, {.tracers = Selection::kCupti});
  return FinishChunk();
}

void DevicePlane::NameLines() {
  for (Run& run : builder_.chunk().runs) {
    LineInfo& line = run.line;
    const auto stream = static_cast<uint32_t>(line.id);
    if (line.kind == LineKind::kMemory) {
      line.name = "Allocations";
    } else if (line.kind == LineKind::kWaits) {
      line.name = stream == abi::kNoId ? "Waits" : absl::StrCat("Waits on stream #", stream);
    } else {
      std::vector<absl::string_view> contents;
      for (size_t i = 0; i < std::size(kStreamContents); ++i) {
        if (kinds_on_stream_[stream] >> i & 1) contents.push_back(kStreamContents[i].second);
      }
      line.name = absl::StrCat("Stream #", stream, "(", absl::StrJoin(contents, ","), ")");
      if (const auto named = stream_names_.find(stream); named != stream_names_.end()) {
        line.display_name = absl::StrCat(line.name, " ", ValidUtf8(named->second));
      }
    }
  }
}

ConvertedChunk DevicePlane::FinishChunk() {
  NameLines();
  if (is_described_) AddCapabilities(device_, device_name_, builder_);
  ConvertedChunk converted = builder_.Finish();
  converted.only_for = selection_;
  details_.clear();
  own_ops_.clear();
  UseCause(nullptr);
  return converted;
}

void DevicePlane::Flush() {
  if (builder_.row_count() != 0) output_.Deliver(FinishChunk());
}

}  // namespace planetrace
