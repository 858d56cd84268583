#include "client/import/json/json_repair.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/import/json/json_landmarks.h"
#include "client/import/json/json_object.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

// Each broken value may cost a scan of the whole object, so this bounds the time.
constexpr int kMaxBrokenValues = 32;

bool IsWholeJsonValue(const std::string& text) {
  const JsonParseResult result = CheckJsonValue(text.c_str());
  return result.ok() && result.size == text.size();
}

std::string QuoteAsJson(absl::string_view text) {
  return absl::StrCat("\"", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

bool IsQuoted(absl::string_view text) {
  return text.size() >= 2 && text.front() == '"' && text.back() == '"';
}

// A writer that leaves a quote or a backslash bare escapes nothing, so the text is taken literally.
std::string MendString(absl::string_view quoted) {
  const absl::string_view text = quoted.substr(1, quoted.size() - 2);
  const bool is_quoted_twice = IsQuoted(text) && std::count(text.begin(), text.end(), '"') == 2;
  return QuoteAsJson(is_quoted_twice ? text.substr(1, text.size() - 2) : text);
}

std::optional<std::string> MendNumber(absl::string_view text) {
  static const LazyRE2 kDecimalComma = {R"(-?(?:0|[1-9]\d*),\d+(?:[eE][-+]?\d{1,2})?)"};
  static const LazyRE2 kThousands = {R"(-?[1-9]\d{0,2}(?:,\d{3}){1,6}(?:\.\d+)?)"};
  const re2::StringPiece piece(text.data(), text.size());
  if (RE2::FullMatch(piece, *kDecimalComma)) return absl::StrReplaceAll(text, {{",", "."}});
  if (RE2::FullMatch(piece, *kThousands)) return absl::StrReplaceAll(text, {{",", ""}});
  return std::nullopt;
}

std::optional<std::string> MendArgument(absl::string_view text) {
  static const LazyRE2 kBareWord = {R"([-+\w/.()]+)"};
  if (text.empty()) return "null";
  if (IsQuoted(text)) return MendString(text);
  if (RE2::FullMatch({text.data(), text.size()}, *kBareWord)) return QuoteAsJson(text);
  return MendNumber(text);
}

// Reads the members of an object one by one. Where a value does not parse, it reaches up to the
// next key or to the end of the object.
class ObjectRepairer {
 public:
  explicit ObjectRepairer(absl::string_view text) : text_(text) {
    // A run of NULs is a block that never reached the disk, and may join halves of two events.
    if (absl::StrContains(text_, absl::string_view("\0\0", 2))) Lose(JsonLoss::kEvent);
    std::replace(text_.begin(), text_.end(), '\0', ' ');
    text_.resize(text_.find_last_not_of(" ,") + 1);
    rest_ = text_;
  }

  RepairedJson Repair(bool is_event) && {
    ReadObject(is_event ? Level::kEvent : Level::kArguments);
    if (!IsWholeJsonValue(result_.json)) result_ = {"{}", JsonLoss::kEvent};
    return std::move(result_);
  }

 private:
  enum class Level { kEvent, kArguments };

  void Lose(JsonLoss loss) { result_.loss = std::max(result_.loss, loss); }

  // Whether `text` starts with the brace that closes an object of that level.
  static bool IsClose(absl::string_view text, Level level) {
    if (!absl::ConsumePrefix(&text, "}")) return false;
    text = SkipJsonSpaces(text);
    if (text.empty() || level == Level::kEvent) return text.empty();
    const bool has_comma = absl::ConsumePrefix(&text, ",");
    text = SkipJsonSpaces(text);
    return text == "}" || (has_comma && IsEventKey(JsonKeyAt(text).value_or("")));
  }

  static absl::string_view SkipSeparators(absl::string_view text) {
    return text.substr(std::min(text.find_first_not_of(" ,"), text.size()));
  }

  void ReadObject(Level level) {
    rest_.remove_prefix(1);
    result_.json += '{';
    // An event whose arguments run on to its end has lost nothing but its closing brace.
    bool may_end = level == Level::kArguments;
    while (!(rest_ = SkipSeparators(rest_)).empty() && !IsClose(rest_, level)) {
      if (broken_values_ > kMaxBrokenValues) {
        Lose(level == Level::kEvent ? JsonLoss::kEvent : JsonLoss::kArguments);
        rest_.remove_prefix(rest_.size());
        break;
      }
      may_end = ReadMember(level) == "args" || level == Level::kArguments;
    }
    if (!absl::ConsumePrefix(&rest_, "}") && !may_end) Lose(JsonLoss::kEvent);
    result_.json += '}';
  }

  // Returns the member's key.
  absl::string_view ReadMember(Level level) {
    const std::optional<absl::string_view> key = JsonKeyAt(rest_, &rest_);
    if (!key) {
      rest_.remove_prefix(1);
      TakeBrokenValue(level);
      Lose(level == Level::kEvent ? JsonLoss::kEvent : JsonLoss::kArguments);
      return "";
    }
    const auto add = [&](absl::string_view value) {
      absl::StrAppend(&result_.json, result_.json.back() == '{' ? "" : ",", QuoteAsJson(*key), ":",
                      value);
    };
    if (level == Level::kEvent && *key == "args" && absl::StartsWith(rest_, "{")) {
      add("");
      ReadObject(Level::kArguments);
    } else if (const std::optional<absl::string_view> value = TakeGoodValue(level)) {
      add(*value);
    } else if (const std::optional<std::string> mended =
                   Mend(level, *key, TakeBrokenValue(level))) {
      add(*mended);
    }
    return *key;
  }

  std::optional<absl::string_view> TakeGoodValue(Level level) {
    const JsonParseResult parsed = CheckJsonValue(rest_.data());
    if (!parsed.ok()) return std::nullopt;
    const absl::string_view after = SkipSeparators(rest_.substr(parsed.size));
    if (!after.empty() && !IsClose(after, level) && !JsonKeyAt(after)) return std::nullopt;
    const absl::string_view value = rest_.substr(0, parsed.size);
    rest_ = after;
    return value;
  }

  absl::string_view TakeBrokenValue(Level level) {
    ++broken_values_;
    // An argument that is itself JSON text has keys inside, so its own closing mark is sought
    // first.
    const size_t kind = rest_.empty() ? 3 : absl::string_view("\"[{").find(rest_[0]);
    std::optional<size_t> size;
    if (level == Level::kArguments && kind < 3) size = FindEndOfValue(level, "\"]}"[kind]);
    if (!size) size = FindEndOfValue(level, std::nullopt);
    const absl::string_view value = rest_.substr(0, size.value_or(rest_.size()));
    rest_.remove_prefix(value.size());
    return absl::StripTrailingAsciiWhitespace(value);
  }

  std::optional<size_t> FindEndOfValue(Level level, std::optional<char> last) const {
    size_t taken = 0;  // How much of the value is not trailing space.
    for (size_t at = 0; at < rest_.size(); ++at) {
      const absl::string_view here = rest_.substr(at);
      const std::optional<absl::string_view> key =
          here[0] == ',' ? JsonKeyAt(SkipJsonSpaces(here.substr(1))) : std::nullopt;
      const bool is_close = IsClose(here, level);
      const bool is_end = is_close || (key && (level == Level::kArguments || IsEventKey(*key)));
      if (is_end && (!last || (taken > 1 && rest_[taken - 1] == *last))) return at;
      if (is_close) break;
      if (here[0] != ' ') taken = at + 1;
    }
    return std::nullopt;
  }

  std::optional<std::string> Mend(Level level, absl::string_view key, absl::string_view value) {
    static constexpr absl::string_view kVitalKeys[] = {"ph",  "cat", "name", "pid",
                                                       "tid", "ts",  "dur"};
    const bool is_vital =
        level == Level::kEvent &&
        std::find(std::begin(kVitalKeys), std::end(kVitalKeys), key) != std::end(kVitalKeys);
    std::optional<std::string> mended = !is_vital ? MendArgument(value) : MendNumber(value);
    if (is_vital && key == "name" && IsQuoted(value)) mended = MendString(value);
    if (level == Level::kEvent && key == "args" && !value.empty()) mended.reset();
    if (!mended) Lose(is_vital ? JsonLoss::kEvent : JsonLoss::kArguments);
    return mended;
  }

  std::string text_;
  absl::string_view rest_;  // Always reaches to the NUL at the end of `text_`.
  int broken_values_ = 0;
  RepairedJson result_;
};

}  // namespace

RepairedJson RepairEvent(absl::string_view text) { return ObjectRepairer(text).Repair(true); }

RepairedJson RepairJsonObject(absl::string_view text) { return ObjectRepairer(text).Repair(false); }

}  // namespace planetrace
