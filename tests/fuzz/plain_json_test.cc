// The quick parser must give what the general one gives, whenever it gives anything.
#include "client/import/json/plain_json.h"

#include <gtest/gtest.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "tests/fuzz/import_targets.h"

namespace planetrace {
namespace {

std::string RandomJson(std::mt19937& random, int depth, bool is_object) {
  static constexpr const char* kScalars[] = {
      "0",    "-0",    "17",   "-2.50", "1e5",      "1.5E-07",  "12345678901234567890123",
      "true", "false", "null", R"("")", R"("a b")", R"("[,]")", R"("é, and over 8 bytes")"};
  static constexpr const char* kKeys[] = {R"("args":)", R"("name":)", R"("":)", R"("Input Dims":)"};
  const auto spaces = [&] { return std::string(random() % 3, ' '); };
  std::string text = (is_object ? "{" : "[") + spaces();
  for (size_t left = random() % 5; left > 0; --left) {
    if (is_object) text += kKeys[random() % std::size(kKeys)] + spaces();
    text += depth < 4 && random() % 3 == 0 ? RandomJson(random, depth + 1, random() % 2 == 0)
                                           : kScalars[random() % std::size(kScalars)];
    text += spaces() + (left > 1 ? "," + spaces() : "");
  }
  return text + (is_object ? "}" : "]");
}

TEST(PlainJson, TakesAllPlainObjectsAndAgreesOnThem) {
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    const std::string text = RandomJson(random, 0, true);
    ASSERT_EQ(ParsePlainAndGeneralJson(text + ", {}"), text.size()) << text;
  }
}

TEST(PlainJson, AgreesOnWhateverItTakesOfDamagedObjects) {
  constexpr absl::string_view kPoison("\"\\{}[],:-.eE09 \tnN\xff\0", 20);
  std::mt19937 random(2);
  int taken = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string text = RandomJson(random, 1, true);
    text.replace(1 + random() % (text.size() - 1), random() % 3, random() % 3,
                 kPoison[random() % kPoison.size()]);
    taken += ParsePlainAndGeneralJson(text) > 0 ? 1 : 0;
  }
  EXPECT_GT(taken, 1000);
  EXPECT_LT(taken, 19000);
}

TEST(PlainJson, DeclinesWhatIsPastItsLimits) {
  const auto repeated = [](int count, absl::string_view item) {
    std::string text;
    while (count-- > 0) absl::StrAppend(&text, item);
    return text;
  };
  for (const std::string& members :
       {repeated(100, R"("a":1,)") + R"("b":1)", R"("a":)" + repeated(30, "[") + repeated(30, "]"),
        R"("a":[)" + repeated(40000, "1,") + "1]", R"("a":[)" + repeated(40000, "[],") + "1]",
        R"("a":)" + repeated(400, "9"), std::string(R"("a":1e999)")}) {
    EXPECT_EQ(ParsePlainAndGeneralJson("{" + members + "}"), 0);
  }
}

}  // namespace
}  // namespace planetrace
