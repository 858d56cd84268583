#include "client/import/trace/trace_time.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "client/import/imported_host.h"

namespace planetrace {

namespace {

// The quick way for "12" and "12.345", with at most six decimals.
std::optional<absl::int128> ParsePlainPicoseconds(absl::string_view text) {
  constexpr size_t kMaxWholeDigits = 16;
  size_t at = 0;
  const auto is_digit = [&] { return at < text.size() && text[at] >= '0' && text[at] <= '9'; };
  int64_t us = 0;
  while (at < kMaxWholeDigits && is_digit()) us = us * 10 + (text[at++] - '0');
  if (at == 0 || us >= kLatestImportNs / 1000) return std::nullopt;
  int64_t ps = 0;
  if (at < text.size() && text[at] == '.') {
    ++at;
    for (const int64_t unit_ps : {100'000, 10'000, 1000, 100, 10, 1}) {
      if (!is_digit()) break;
      ps += unit_ps * (text[at++] - '0');
    }
  }
  if (at < text.size()) return std::nullopt;
  return absl::int128(us) * 1'000'000 + ps;
}

}  // namespace

std::optional<absl::int128> ParsePicoseconds(absl::string_view text) {
  if (const std::optional<absl::int128> plain = ParsePlainPicoseconds(text)) return plain;
  const auto take_digits = [&] {
    size_t count = 0;
    while (count < text.size() && text[count] >= '0' && text[count] <= '9') ++count;
    const absl::string_view digits = text.substr(0, count);
    text.remove_prefix(count);
    return digits;
  };
  text = absl::StripAsciiWhitespace(text);
  const bool is_negative = absl::ConsumePrefix(&text, "-");
  const absl::string_view whole = take_digits();
  const absl::string_view fraction = absl::ConsumePrefix(&text, ".") ? take_digits() : "";
  int32_t exponent = 0;
  if (!text.empty() && (absl::ascii_tolower(text[0]) != 'e' ||
                        !absl::SimpleAtoi(text.substr(1), &exponent) || exponent > 400)) {
    return std::nullopt;
  }
  if (whole.empty() && fraction.empty()) return std::nullopt;

  // Reads the digits as if the decimal point stood where the exponent moves it.
  const int64_t point = std::ssize(whole) + exponent;
  const auto digit = [&](int64_t index) {
    if (index >= 0 && index < std::ssize(whole)) return whole[index] - '0';
    index -= std::ssize(whole);
    return index >= 0 && index < std::ssize(fraction) ? fraction[index] - '0' : 0;
  };
  int64_t us = 0;
  for (int64_t i = 0; i < point; ++i) {
    us = us * 10 + digit(i);
    if (us >= kLatestImportNs / 1000) return std::nullopt;
  }
  int64_t ps = 0;
  for (int64_t i = point; i < point + 6; ++i) ps = ps * 10 + digit(i);
  // A time that went through a double can be written as 0.29999999999999999.
  ps += digit(point + 6) >= 5 ? 1 : 0;
  const absl::int128 time_ps = absl::int128(us) * 1'000'000 + ps;
  return is_negative ? -time_ps : time_ps;
}

std::optional<int> TraceEras::Add(absl::int128 start_ps, int64_t duration_ps) {
  constexpr int kMaxEras = 256;
  for (int index = start_ps == 0 ? kZero : kZero + 1; index < kMaxEras; ++index) {
    if (index == std::ssize(eras_)) eras_.push_back({static_cast<int64_t>(start_ps / 1000)});
    Era& era = eras_[index];
    const absl::int128 offset_ps = start_ps - absl::int128(era.origin_ns) * 1000;
    if (offset_ps > kMaxTraceSpanPs || offset_ps < -kMaxTraceSpanPs) continue;
    ++era.events;
    era.latest_ps = std::max(era.latest_ps, static_cast<int64_t>(offset_ps) + duration_ps);
    return index;
  }
  return std::nullopt;
}

int TraceEras::Largest() const {
  if (eras_.size() == 1) return kZero;
  const auto fewer = [](const Era& a, const Era& b) { return a.events < b.events; };
  return static_cast<int>(std::max_element(eras_.begin() + 1, eras_.end(), fewer) - eras_.begin());
}

}  // namespace planetrace
