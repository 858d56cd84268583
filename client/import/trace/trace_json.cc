#include "client/import/trace/trace_json.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "client/import/json/json_landmarks.h"
#include "client/import/json/json_window.h"
#include "client/import/json/plain_json.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

// Walks the outer object and its arrays, and hands each value in them to the JSON parser.
class TraceReader {
 public:
  TraceReader(InputFile& input, absl::FunctionRef<absl::Status(const JsonRecord&)> take)
      : window_(input), take_(take) {}

  absl::StatusOr<TraceFaults> Read() {
    for (absl::string_view text; status_.ok() && !(text = SkipSeparators()).empty();) {
      if (is_in_events_) {
        StepAmongEvents(text);
      } else {
        StepAtTopLevel(text);
      }
    }
    RETURN_IF_ERROR(status_);
    RETURN_IF_ERROR(window_.status());
    faults_.is_cut = faults_.is_cut || is_in_object_;
    faults_.size = window_.offset();
    return faults_;
  }

 private:
  absl::string_view SkipSeparators() {
    while (true) {
      const absl::string_view text = window_.Ahead();
      size_t count = 0;
      while (count < text.size() && (text[count] == ' ' || text[count] == ',')) ++count;
      window_.Skip(count);
      if (count < text.size() || text.empty()) return window_.Ahead();
    }
  }

  void Take(TraceSection section, JsonLoss loss = JsonLoss::kNothing, bool was_repaired = false) {
    Take({section, parser_.fields(), parser_.args(), loss, was_repaired});
  }

  void Take(const JsonRecord& record) {
    last_is_incomplete_ = record.fields.Text("ph").empty() || record.fields.Text("ts").empty();
    status_.Update(take_(record));
  }

  void LoseEvents(size_t count) {
    for (size_t i = 0; i < count; ++i) status_.Update(take_({.loss = JsonLoss::kEvent}));
  }

  void NoteFault(size_t distance, absl::string_view what) {
    if (!faults_.first.empty()) return;
    faults_.first = absl::StrCat("at byte ", FormatCount(window_.offset() + distance), ": ", what);
  }

  // Calls `parse` on the value that comes next, with more of the file each time that it runs out.
  template <typename Parser>
  JsonParseResult ParseAhead(const Parser& parse) {
    constexpr size_t kLongestToken = 16;
    for (absl::string_view text = window_.Ahead();; text = window_.Widen()) {
      const JsonParseResult result = parse(text.data());
      if (window_.has_all() || result.size + (result.ok() ? 1 : kLongestToken) <= text.size()) {
        return result;
      }
      static_assert(kMaxJsonRecordBytes == 32 << 20);
      if (text.size() >= kMaxJsonRecordBytes)
        return {0, "It has a record past the limit of 32 MiB."};
    }
  }
  JsonParseResult ParseObjectAhead() {
    return ParseAhead([&](const char* text) { return parser_.Parse(text); });
  }

  // The text before what `find` finds, or as much as a record may have. It is not yet skipped.
  struct Stretch {
    absl::string_view text;
    bool is_whole = false;
  };
  Stretch Seek(absl::FunctionRef<std::optional<size_t>(absl::string_view)> find) {
    for (absl::string_view text = window_.Ahead();; text = window_.Widen()) {
      if (const std::optional<size_t> size = find(text)) return {text.substr(0, *size), true};
      if (window_.has_all()) return {text, false};
      // The next search starts early enough to see a landmark that this one saw only half of.
      if (text.size() >= kMaxJsonRecordBytes) {
        return {text.substr(0, text.size() - kJsonLookaheadBytes), false};
      }
    }
  }

  void StepAmongEvents(absl::string_view text) {
    if (text[0] == '{') return ReadEvent();
    if (text[0] == ']') {
      is_in_events_ = false;
      window_.Skip(1);
    } else if (text[0] == '[' && absl::StartsWith(SkipJsonSpaces(text.substr(1)), "{")) {
      window_.Skip(1);  // A writer that never closes its array has started again.
    } else if (IsTopLevelKey(JsonKeyAt(text).value_or("")) ||
               (window_.has_all() && absl::StripTrailingAsciiWhitespace(text) == "}")) {
      is_in_events_ = false;
    } else {
      SkipStrayBytes();
    }
  }

  void ReadEvent() {
    is_in_long_damage_ = false;
    if (const size_t size = plain_parser_.Parse(window_.Ahead().data()); size > 0) {
      window_.Skip(size);
      return Take({TraceSection::kEvent, plain_parser_.fields(), plain_parser_.args()});
    }
    last_is_incomplete_ = true;
    const JsonParseResult parsed = ParseObjectAhead();
    if (parsed.ok()) {
      window_.Skip(parsed.size);
      return Take(TraceSection::kEvent);
    }
    faults_.has_invalid_json = true;
    const bool ran_out = window_.has_all() && parsed.size >= window_.Ahead().size();
    const Stretch event = Seek([&](absl::string_view text) {
      return FindEndOfDamagedEvent(text, window_.has_all() && !ran_out);
    });
    // The last event of an array that was never closed has nothing after it to mark its end.
    const bool is_last = !event.is_whole && window_.has_all() && !ran_out && !is_in_object_ &&
                         event.text[event.text.find_last_not_of(" ,")] == '}';
    const size_t count = CountEventsIn(event.text);
    if ((event.is_whole || is_last) && count <= 1) {
      const RepairedJson repaired = RepairEvent(event.text);
      if (repaired.loss == JsonLoss::kEvent) NoteFault(parsed.size, parsed.fault);
      if (absl::StrContains(event.text, absl::string_view("\0\0", 2))) {
        faults_.stray_bytes += std::count(event.text.begin(), event.text.end(), '\0');
      }
      const bool is_readable = parser_.Parse(repaired.json.c_str()).ok();
      Take(TraceSection::kEvent, is_readable ? repaired.loss : JsonLoss::kEvent, true);
    } else {
      if (!ran_out) NoteFault(parsed.size, parsed.fault);
      LoseEvents(std::max<size_t>(count, 1));
      is_in_long_damage_ = !event.is_whole;
      faults_.is_cut = !event.is_whole && window_.has_all();
    }
    window_.Skip(event.text.size());
  }

  void SkipStrayBytes() {
    const JsonParseResult parsed = ParseAhead(CheckJsonValue);
    faults_.has_invalid_json = faults_.has_invalid_json || !parsed.ok();
    NoteFault(0, parsed.ok() ? "An event is not an object." : parsed.fault);
    const Stretch stray = Seek(
        [&](absl::string_view text) { return FindEndOfDamagedEvent(text, window_.has_all()); });
    // An event that closed too early has been counted already, for its lack of a phase or a time.
    const bool is_rest = JsonKeyAt(stray.text) && last_is_incomplete_;
    const size_t count = CountEventsIn(stray.text);
    LoseEvents(is_in_long_damage_ ? count : std::max<size_t>(count, 1) - (is_rest ? 1 : 0));
    faults_.stray_bytes += stray.text.size();
    is_in_long_damage_ = !stray.is_whole;
    window_.Skip(stray.text.size());
  }

  // Whether an object that is in no array is an event, and not a whole trace.
  static bool StartsLoneEvent(absl::string_view text) {
    return IsEventKey(JsonKeyAt(SkipJsonSpaces(text.substr(1))).value_or("")) &&
           FindEventOrTopLevelKey(text.substr(0, kJsonLookaheadBytes)) == 0;
  }

  void StepAtTopLevel(absl::string_view text) {
    absl::string_view value;
    if (const std::optional<absl::string_view> key = JsonKeyAt(text, &value);
        key && !IsEventKey(*key)) {
      is_in_object_ = true;
      const std::string name(*key);
      window_.Skip(text.size() - value.size());
      ReadMember(name);
    } else if (text[0] == '{' && StartsLoneEvent(text)) {
      is_in_events_ = true;
    } else if (!is_in_object_ && (text[0] == '{' || text[0] == '[')) {
      status_.Update(take_({TraceSection::kNextTrace}));
      (text[0] == '{' ? is_in_object_ : is_in_events_) = true;
      window_.Skip(1);
    } else if (text[0] == '}' || text[0] == ']') {
      is_in_object_ = is_in_object_ && text[0] == ']';
      window_.Skip(1);
    } else if (absl::StartsWith(text, kByteOrderMark)) {
      window_.Skip(kByteOrderMark.size());
    } else {
      SkipMetadata(/*is_broken=*/!JsonKeyAt(text) && text[0] != '\0');
    }
  }

  void ReadMember(const std::string& key) {
    const absl::string_view text = window_.Ahead();
    if (absl::StartsWith(text, "[") && key == "traceEvents") {
      is_in_events_ = faults_.has_event_list = true;
      return window_.Skip(1);
    }
    if (absl::StartsWith(text, "[") && key == "deviceProperties") return ReadDevices();
    if (absl::StartsWith(text, "{") && key == "distributedInfo") return ReadDistributedInfo();
    const JsonParseResult parsed = ParseAhead(CheckJsonValue);
    const absl::string_view ahead = window_.Ahead(parsed.size + kJsonLookaheadBytes);
    const absl::string_view after = SkipJsonSpaces(ahead.substr(parsed.size));
    // A number that the end of the file follows may have lost digits.
    const bool is_whole = parsed.ok() && !after.empty() && (after[0] == ',' || after[0] == '}');
    // The key "traceEvents" may itself be damaged, and its events must not go with it.
    const bool holds_events = !faults_.has_event_list && absl::StartsWith(ahead, "[") &&
                              CountEventsIn(ahead.substr(0, parsed.size)) > 0;
    if (!is_whole || holds_events) {
      const bool is_only_large = parsed.size == 0 && ahead.size() >= kMaxJsonRecordBytes;
      return SkipMetadata(/*is_broken=*/!is_only_large);
    }
    if (IsTopLevelKey(key) &&
        parser_.Parse(absl::StrCat("{\"", key, "\":", ahead.substr(0, parsed.size), "}").c_str())
            .ok()) {
      Take(TraceSection::kValue);
    }
    window_.Skip(parsed.size);
  }

  void ReadDevices() {
    window_.Skip(1);
    while (absl::StartsWith(SkipSeparators(), "{")) {
      const JsonParseResult parsed = ParseObjectAhead();
      if (!parsed.ok()) return SkipMetadata(/*is_broken=*/true);
      window_.Skip(parsed.size);
      // If the array lost its end, this is an event, which must not go uncounted.
      Take(parser_.fields().Text("ph").empty() ? TraceSection::kDevice : TraceSection::kEvent);
    }
  }

  void ReadDistributedInfo() {
    if (const JsonParseResult parsed = ParseObjectAhead(); parsed.ok()) {
      window_.Skip(parsed.size);
      return Take(TraceSection::kDistributedInfo);
    }
    // Its rank and world size come first, and an on-demand trace can have broken groups after them.
    const Stretch info = Seek(FindEventOrTopLevelKey);
    const size_t last_comma = info.text.rfind(',');
    if (last_comma != absl::string_view::npos &&
        parser_.Parse(RepairJsonObject(info.text.substr(0, last_comma)).json.c_str()).ok()) {
      Take(TraceSection::kDistributedInfo);
    }
    SkipMetadata(/*is_broken=*/true);
  }

  // Goes on at the next thing that matters, whatever lies between.
  void SkipMetadata(bool is_broken) {
    const Stretch skipped = Seek(FindEventOrTopLevelKey);
    faults_.skipped_metadata = faults_.skipped_metadata || is_broken;
    LoseEvents(CountEventsIn(skipped.text));
    if (!skipped.is_whole && window_.has_all() &&
        absl::EndsWith(absl::StripTrailingAsciiWhitespace(skipped.text), "}")) {
      is_in_object_ = false;
    }
    window_.Skip(skipped.text.size());
    is_in_events_ = skipped.is_whole && window_.Ahead()[0] == '{';
  }

  JsonWindow window_;
  absl::FunctionRef<absl::Status(const JsonRecord&)> take_;
  absl::Status status_;
  PlainJsonParser plain_parser_;
  JsonObjectParser parser_;
  TraceFaults faults_;
  bool is_in_object_ = false;
  bool is_in_events_ = false;
  bool last_is_incomplete_ = true;  // The last record lacks a phase or a time.
  bool is_in_long_damage_ = false;  // The last damage was too long to be skipped at once.
};

}  // namespace

absl::StatusOr<TraceFaults> ReadTraceJson(InputFile& input,
                                          absl::FunctionRef<absl::Status(const JsonRecord&)> take) {
  return TraceReader(input, take).Read();
}

}  // namespace planetrace
