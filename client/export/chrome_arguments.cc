#include "client/export/chrome_arguments.h"

#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

// Holistic Trace Analysis 0.5 puts row numbers into the narrowest type that holds the correlation
// ids, which with pandas 3 fails when those are small.
constexpr uint64_t kFirstPyTorchCorrelation = 1'000'000'000;
constexpr char kBandwidthArgument[] = "memory bandwidth (GB/s)";

// The bits of a string's memo. All but the first two say what it means as a key.
enum StringTrait : uint64_t {
  kIsKnown = 1,
  kIsPlain = 2,
  kIsCorrelationKey = 4,
  kIsRootKey = 8,
  kIsReservedKey = 16,  // Tools take an event with a `stream` for a device's.
  kIsCopyDetailsKey = 32,
};

uint64_t TraitsOfString(absl::string_view text) {
  uint64_t traits = kIsKnown;
  if (IsPlainInJson(text)) traits |= kIsPlain;
  if (text == stat::kCorrelationId) traits |= kIsCorrelationKey;
  if (text == stat::kIsRoot) traits |= kIsRootKey;
  if (text == "stream" || text == "correlation") traits |= kIsReservedKey;
  if (text == stat::kMemcpyDetails || text == stat::kMemsetDetails) traits |= kIsCopyDetailsKey;
  return traits;
}

void PutBytesMoved(const Event& event, const std::string& details, JsonText& json) {
  static const LazyRE2 kSize = {R"((?:size|num_bytes):(\d+))"};
  int64_t bytes = 0;
  if (!RE2::PartialMatch(details, *kSize, &bytes)) return;
  json.Raw(R"(,"bytes":)").Int(bytes);
  if (event.FindStat(kBandwidthArgument)) return;
  const double duration_ns = static_cast<double>(std::max<int64_t>(event.duration_ps, 1)) / 1000;
  json.Raw(",").String(kBandwidthArgument).Raw(":");
  json.Value(StatValue::Double(static_cast<double>(bytes) / duration_ns));
}

}  // namespace

uint64_t ChromeArguments::CorrelationOf(uint64_t id) {
  if (!correlation_offset_) {
    correlation_offset_ =
        (launching_processes_++ << 32) + (as_pytorch_ ? kFirstPyTorchCorrelation : 0);
  }
  return id + *correlation_offset_;
}

void ChromeArguments::Put(const Event& event, const TrackTraits& track, const EventLinks& links,
                          JsonText& json) {
  const std::string* const strings = event.source->chunk.strings.data();
  uint64_t* const memos = event.source->string_memo.data();
  const auto traits_of = [&](uint64_t string) {
    if (memos[string] == 0) memos[string] = TraitsOfString(strings[string]);
    return memos[string];
  };
  bool is_first = true;
  const auto next = [&]() -> JsonText& {
    return std::exchange(is_first, false) ? json : json.Raw(",");
  };
  ForEachShownStat(event, [&](const Stat& stat) {
    const uint64_t key = traits_of(stat.key);
    const StatValue value{stat.kind, stat.bits};
    if ((key & kIsCorrelationKey) != 0 && value.is_integer() &&
        (links.launch_id || !links.is_launch)) {
      next().Raw(R"("correlation":)").Uint(CorrelationOf(stat.bits));
      return;
    }
    // The ProfilerStep around it is the step.
    if ((key & kIsRootKey) != 0 && as_pytorch_ && links.step) return;
    if ((key & kIsReservedKey) != 0) {
      next().String(strings[stat.key] + "_").Raw(":");
    } else {
      next().String(strings[stat.key], (key & kIsPlain) != 0).Raw(":");
    }
    if (!value.is_text()) {
      json.Value(value);
      return;
    }
    json.String(strings[stat.bits], (traits_of(stat.bits) & kIsPlain) != 0);
    if ((key & kIsCopyDetailsKey) != 0) PutBytesMoved(event, strings[stat.bits], json);
  });
  if (track.is_on_device) next().Raw(R"("device":)").Int(event.track->plane->id);
  if (!track.is_device_work && track.kind != LineKind::kWaits) return;
  // A wait for the whole device has the id that CUPTI gives to no stream. Tools know that as -1.
  const int64_t stream = event.track->line.id;
  next().Raw(R"("stream":)").Int(stream == UINT32_MAX ? -1 : stream);
}

}  // namespace planetrace
