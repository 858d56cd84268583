#include "proto/base/units.h"

#include <gmock/gmock.h>

#include "proto/base/status.h"

namespace planetrace {
namespace {

using testing::HasSubstr;

TEST(Units, DurationsReadAsPeopleTypeThem) {
  const std::pair<const char*, int64_t> milliseconds[] = {
      {"5s", 5000},        {"500ms", 500},  {" 1.5 min ", 90'000}, {"1h30min", 5'400'000},
      {"2 Seconds", 2000}, {"2m", 120'000}, {"1000µs", 1},         {".5s", 500},
      {"5\u00A0s", 5000},  {"0", 0}};
  for (const auto& [text, expected] : milliseconds) {
    EXPECT_EQ(ParseDuration(text).value_or(absl::InfiniteDuration()), absl::Milliseconds(expected))
        << text;
  }
}

TEST(Units, UnclearDurationsAreRefusedWithChoices) {
  EXPECT_THAT(MessageOf(ParseDuration("2M").status()), HasSubstr("2ms, 2s or 2min"));
  EXPECT_THAT(MessageOf(ParseDuration("5").status()), HasSubstr("unclear"));
  for (const char* text : {"", "s", "-5s", "5 parsecs", "1,5s", "5s5", "1e99s", "99999999999h"}) {
    EXPECT_FALSE(ParseDuration(text).ok()) << text;
  }
}

TEST(Units, SizesTellBinaryFromDecimal) {
  EXPECT_EQ(*ParseBytes("4096"), 4096);
  EXPECT_EQ(*ParseBytes("64MiB"), 64 << 20);
  EXPECT_EQ(*ParseBytes("64Mi"), 64 << 20);
  EXPECT_EQ(*ParseBytes("1.5 GB"), 1'500'000'000);
  for (const char* text : {"", "-1", "MiB", "12 apples", "99999999999TiB"}) {
    EXPECT_FALSE(ParseBytes(text).ok()) << text;
  }
}

TEST(Units, FormatsRoundIntoTheNextUnit) {
  EXPECT_EQ(FormatNanoseconds(12), "12 ns");
  EXPECT_EQ(FormatNanoseconds(999'600), "1 ms");
  EXPECT_EQ(FormatNanoseconds(-12'345), "-12.3 us");
  EXPECT_EQ(FormatNanoseconds(3600e9), "3600 s");
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 << 19), "1.5 MiB");
  EXPECT_EQ(FormatCount(1'234'567), "1,234,567");
  EXPECT_EQ(Plural(1, "process", "processes"), "1 process");
  EXPECT_EQ(Plural(1000, "host"), "1,000 hosts");
}

}  // namespace
}  // namespace planetrace
