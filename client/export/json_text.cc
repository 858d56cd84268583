#include "client/export/json_text.h"

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <algorithm>
#include <cmath>

namespace planetrace {
namespace {

char* PutThreeDigits(char* at, uint32_t value) {
  at[0] = static_cast<char>('0' + value / 100);
  at[1] = static_cast<char>('0' + value / 10 % 10);
  at[2] = static_cast<char>('0' + value % 10);
  return at + 3;
}

}  // namespace

std::string JsonString(absl::string_view text) {
  rapidjson::StringBuffer buffer;
  rapidjson::Writer<rapidjson::StringBuffer>(buffer).String(text.empty() ? "" : text.data(),
                                                            text.size());
  return {buffer.GetString(), buffer.GetSize()};
}

bool IsPlainInJson(absl::string_view text) {
  return std::none_of(text.begin(), text.end(), [](char letter) {
    return letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ';
  });
}

JsonText& JsonText::Time(int64_t time_ps) {
  const auto time = static_cast<uint64_t>(std::max<int64_t>(time_ps, 0));
  const auto fraction = static_cast<uint32_t>(time % 1'000'000);
  Uint(time / 1'000'000).Need(kNumberBytes);
  *at_ = '.';
  at_ = PutThreeDigits(at_ + 1, fraction / 1000);
  if (fraction % 1000 != 0) at_ = PutThreeDigits(at_, fraction % 1000);
  return *this;
}

JsonText& JsonText::Value(const StatValue& value) {
  if (value.is_text()) return String(value.text);
  if (value.kind == StatKind::kUint64) return Uint(value.bits);
  if (value.kind != StatKind::kDouble) return Int(value.AsInt());
  if (!std::isfinite(value.AsDouble()))
    return String(value.ToString());  // JSON has no such number.
  rapidjson::StringBuffer buffer;
  rapidjson::Writer<rapidjson::StringBuffer>(buffer).Double(value.AsDouble());
  return Raw({buffer.GetString(), buffer.GetSize()});
}

void JsonText::Grow(size_t size) {
  output_.Advance(at_);
  at_ = output_.Reserve(size + kRoomBytes);
  end_ = at_ + size + kRoomBytes;
}

JsonText& JsonText::Escaped(absl::string_view text) { return Raw(JsonString(text)); }

}  // namespace planetrace
