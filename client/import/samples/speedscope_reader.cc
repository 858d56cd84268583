#include "client/import/samples/speedscope_reader.h"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include "absl/container/flat_hash_map.h"
#include "client/import/json/json_object.h"
#include "client/import/json/json_window.h"
#include "client/import/samples/sample_import.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr size_t kMaxSpeedscopeBytes = 256 << 20;

// A stream for RapidJSON. It ends early within a value that is too long to hold.
class SpeedscopeStream {
 public:
  using Ch = char;

  explicit SpeedscopeStream(JsonWindow& window) : window_(window) {}

  char Peek() { return IsInLongValue() ? '\0' : *window_.Ahead(1).data(); }
  char Take() {
    const char next = Peek();
    if (next != '\0') window_.Skip(1);
    return next;
  }
  size_t Tell() const { return window_.offset(); }
  // RapidJSON needs these to exist, and calls them only when it parses in place.
  static char* PutBegin() { return nullptr; }
  static void Put(char /*byte*/) {}
  static size_t PutEnd(char* /*begin*/) { return 0; }

  void EndValue() { value_offset_ = window_.offset(); }
  bool IsInLongValue() const { return window_.offset() - value_offset_ > kMaxJsonRecordBytes; }

 private:
  JsonWindow& window_;
  uint64_t value_offset_ = 0;
};

class SpeedscopeHandler
    : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, SpeedscopeHandler> {
 public:
  SpeedscopeHandler(SpeedscopeStream& stream, SpeedscopeFile& file)
      : stream_(stream), file_(file) {}

  bool Default() { return GoOn(); }
  bool Int(int value) { return Double(value); }
  bool Uint(unsigned value) { return Double(value); }
  bool Int64(int64_t value) { return Double(static_cast<double>(value)); }
  bool Uint64(uint64_t value) { return Double(static_cast<double>(value)); }
  bool Double(double value) {
    const Place place = places_.back();
    if (place == Place::kSample) PushFrame(value);
    if (place == Place::kWeights) AddWeight(value);
    if (place == Place::kFrame && key_ == "line" && value > 0 && value < INT32_MAX) {
      file_.frames.back().line = static_cast<int64_t>(value);
    }
    return GoOn();
  }
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    if (std::string* const field = TextField()) {
      field->assign(text, size);
      bytes_ += size;
    }
    return GoOn();
  }
  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    key_.assign(text, size);
    return GoOn();
  }
  bool StartObject() { return Open(/*is_object=*/true); }
  bool StartArray() { return Open(/*is_object=*/false); }
  bool EndObject(rapidjson::SizeType count) { return EndArray(count); }
  bool EndArray(rapidjson::SizeType /*count*/) {
    if (places_.back() == Place::kSample) Keep(file_.profiles.back().stacks, stack_);
    places_.pop_back();
    return GoOn();
  }

  bool is_full() const { return bytes_ > kMaxSpeedscopeBytes; }

 private:
  enum class Place {
    kOutside,
    kTop,
    kShared,
    kFrames,
    kFrame,
    kProfiles,
    kProfile,
    kSamples,
    kSample,
    kWeights,
    kOther
  };

  bool GoOn() {
    stream_.EndValue();
    return !is_full() && places_.size() <= kMaxJsonDepth;
  }

  template <typename Item>
  void Keep(std::vector<Item>& items, Item item) {
    items.push_back(std::move(item));
    bytes_ += sizeof(Item);
  }

  Place Inner(bool is_object) const {
    static constexpr struct {
      Place outer;
      const char* key;  // Null in an array.
      bool is_object;
      Place inner;
    } kNesting[] = {{Place::kSamples, nullptr, false, Place::kSample},
                    {Place::kOutside, nullptr, true, Place::kTop},
                    {Place::kTop, "shared", true, Place::kShared},
                    {Place::kShared, "frames", false, Place::kFrames},
                    {Place::kFrames, nullptr, true, Place::kFrame},
                    {Place::kTop, "profiles", false, Place::kProfiles},
                    {Place::kProfiles, nullptr, true, Place::kProfile},
                    {Place::kProfile, "samples", false, Place::kSamples},
                    {Place::kProfile, "weights", false, Place::kWeights}};
    for (const auto& rule : kNesting) {
      if (rule.outer == places_.back() && rule.is_object == is_object &&
          (rule.key == nullptr || key_ == rule.key)) {
        return rule.inner;
      }
    }
    return Place::kOther;
  }

  bool Open(bool is_object) {
    const Place place = Inner(is_object);
    places_.push_back(place);
    if (place == Place::kFrame) Keep(file_.frames, {});
    if (place == Place::kProfile) Keep(file_.profiles, {});
    if (place == Place::kSample) stack_ = depth_ = 0;
    return GoOn();
  }

  std::string* TextField() {
    if (places_.back() == Place::kFrame) {
      SpeedscopeFile::Frame& frame = file_.frames.back();
      return key_ == "name" ? &frame.name : key_ == "file" ? &frame.file : nullptr;
    }
    if (places_.back() != Place::kProfile) return nullptr;
    SpeedscopeFile::Profile& profile = file_.profiles.back();
    if (key_ == "type") return &profile.type;
    return key_ == "name" ? &profile.name : key_ == "unit" ? &profile.unit : nullptr;
  }

  void PushFrame(double index) {
    if (++depth_ > kMaxSampledDepth) return;
    const uint32_t frame =
        index >= 0 && index < UINT32_MAX ? static_cast<uint32_t>(index) : UINT32_MAX;
    const auto [entry, is_new] = stacks_.try_emplace({stack_, frame}, file_.nodes.size() + 1);
    if (is_new) {
      Keep(file_.nodes, {stack_, frame});
      bytes_ += 2 * sizeof *entry;
    }
    stack_ = entry->second;
  }

  void AddWeight(double weight) {
    std::vector<SpeedscopeFile::Weights>& weights = file_.profiles.back().weights;
    if (weights.empty() || weights.back().each != weight) Keep(weights, {weight});
    ++weights.back().count;
  }

  SpeedscopeStream& stream_;
  SpeedscopeFile& file_;
  std::vector<Place> places_ = {Place::kOutside};
  std::string key_;
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, uint32_t> stacks_;  // By caller and frame.
  uint32_t stack_ = 0;
  uint32_t depth_ = 0;
  size_t bytes_ = 0;
};

}  // namespace

absl::StatusOr<SpeedscopeFile> ReadSpeedscope(InputFile& input) {
  JsonWindow window(input);
  SpeedscopeStream stream(window);
  SpeedscopeFile file;
  SpeedscopeHandler handler(stream, file);
  const rapidjson::ParseResult result =
      rapidjson::Reader().Parse<rapidjson::kParseTrailingCommasFlag>(stream, handler);
  RETURN_IF_ERROR(window.status());
  RETURN_IF_ERROR(input.damage());
  if (!result.IsError()) return file;
  const std::string start = input.path().string() + " is a speedscope profile that is ";
  if (handler.is_full() || stream.IsInLongValue()) {
    return absl::OutOfRangeError(absl::StrCat(start, "too large to hold in ",
                                              FormatBytes(kMaxSpeedscopeBytes),
                                              ": record with --format raw"));
  }
  if (window.Ahead(1).empty()) {
    return absl::DataLossError(
        absl::StrCat(start, "cut short after ", Plural(window.offset(), "byte")));
  }
  return absl::DataLossError(absl::StrCat(start, "damaged at byte ", FormatCount(result.Offset()),
                                          ": ", rapidjson::GetParseError_En(result.Code())));
}

}  // namespace planetrace
