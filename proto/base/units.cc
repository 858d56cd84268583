#include "proto/base/units.h"

#include <cmath>
#include <optional>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

struct Unit {
  const char* pattern;
  double scale;
};

constexpr Unit kTimeUnits[] = {{"ns|nsecs?|nanoseconds?", 1},
                               {"[uµμ]s|usecs?|microseconds?", 1e3},
                               {"ms|msecs?|milliseconds?", 1e6},
                               {"s|secs?|seconds?", 1e9},
                               {"m|mins?|minutes?", 60e9},
                               {"h|hrs?|hours?", 3600e9},
                               {"d|days?", 86400e9}};
constexpr Unit kByteUnits[] = {{"b?", 1},
                               {"k|ki|kib", 0x1p10},
                               {"m|mi|mib", 0x1p20},
                               {"g|gi|gib", 0x1p30},
                               {"t|ti|tib", 0x1p40},
                               {"kb", 1e3},
                               {"mb", 1e6},
                               {"gb", 1e9},
                               {"tb", 1e12}};

// Adds up terms that are each a number and a unit, as in "1h30min".
std::optional<double> SumTerms(absl::string_view text, std::span<const Unit> units) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const RE2 term(R"((\d+\.?\d*|\.\d+)[\s\p{Zs}]*(\pL*)\s*)");
  re2::StringPiece rest(lower);
  double sum = 0;
  do {
    double number = 0;
    std::string name;
    if (!RE2::Consume(&rest, term, &number, &name)) return std::nullopt;
    const auto unit = std::find_if(units.begin(), units.end(), [&](const Unit& candidate) {
      return RE2::FullMatch(name, candidate.pattern);
    });
    if (unit == units.end() || (name.empty() && !rest.empty())) return std::nullopt;
    sum += number * unit->scale;
  } while (!rest.empty());
  return sum < 0x1p62 ? std::optional(sum) : std::nullopt;
}

}  // namespace

absl::StatusOr<absl::Duration> ParseDuration(absl::string_view text) {
  const std::string typed(absl::StripAsciiWhitespace(text));
  if (typed == "0") return absl::ZeroDuration();
  if (std::string number; RE2::FullMatch(typed, R"(([\d.]+)\s*M?)", &number)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the duration '%s' is unclear: write %sms, %ss or %smin", typed, number, number, number));
  }
  const std::optional<double> nanoseconds = SumTerms(typed, kTimeUnits);
  if (!nanoseconds) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", typed, "' is not a duration: write it like 500ms, 5s or 1.5min"));
  }
  return absl::Nanoseconds(std::llround(*nanoseconds));
}

absl::StatusOr<uint64_t> ParseBytes(absl::string_view text) {
  const std::optional<double> bytes = SumTerms(text, kByteUnits);
  if (!bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", text, "' is not a size: write it like 512KiB, 64MiB or 2GiB"));
  }
  return static_cast<uint64_t>(*bytes);
}

std::string FormatNanoseconds(double nanoseconds) {
  const char* unit = "ns";
  double value = nanoseconds;
  for (const char* larger : {"us", "ms", "s"}) {
    if (std::abs(value) < 999.5) break;
    value /= 1000;
    unit = larger;
  }
  return std::abs(value) < 999.5 ? absl::StrFormat("%.3g %s", value, unit)
                                 : absl::StrFormat("%.0f %s", value, unit);
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto value = static_cast<double>(bytes) / 1024;
  const char* unit = "KiB";
  for (const char* larger : {"MiB", "GiB", "TiB"}) {
    if (value < 1024) break;
    value /= 1024;
    unit = larger;
  }
  return absl::StrFormat("%.1f %s", value, unit);
}

std::string FormatCount(uint64_t count) {
  std::string digits = absl::StrCat(count);
  for (size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return digits;
}

std::string Plural(uint64_t count, absl::string_view one, absl::string_view many) {
  if (count == 1) return absl::StrCat("1 ", one);
  return absl::StrCat(FormatCount(count), " ",
                      many.empty() ? absl::StrCat(one, "s") : std::string(many));
}

}  // namespace planetrace
