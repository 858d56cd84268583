#include "client/diagnose/kernel_names.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"

namespace planetrace::report {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

std::string Elementwise(const std::string& operation) {
  const std::string functor = absl::StrCat(
      "at::native::BinaryFunctor<c10::BFloat16, c10::BFloat16, c10::BFloat16, "
      "at::native::binary_internal::",
      operation, "<float> >");
  return absl::StrCat("void at::native::vectorized_elementwise_kernel<4, ", functor,
                      ", std::array<char*, 3ul> >(int, ", functor, ", std::array<char*, 3ul>)");
}

TEST(KernelNames, ATemplateKeepsItsOperationAloneAndAmongOthers) {
  const auto names = [](const char* operation) {
    return AllOf(StartsWith("vectorized_elementwise_kernel<"), HasSubstr(operation));
  };
  EXPECT_THAT(ShortKernelName(Elementwise("MulFunctor")), names("MulFunctor"));
  const std::vector<std::string> both = {Elementwise("MulFunctor"), Elementwise("DivFunctor")};
  EXPECT_THAT(ShortKernelNames(both), ElementsAre(names("MulFunctor"), names("DivFunctor")));
}

TEST(KernelNames, OneLongWordKeepsThePartThatDiffers) {
  std::string options;
  for (int i = 0; i < 30; ++i) absl::StrAppend(&options, "_OPT", i);
  const std::vector<std::string> both = {"gemm" + options + "_tile64" + options,
                                         "gemm" + options + "_tile128" + options};
  EXPECT_THAT(ShortKernelNames(both),
              ElementsAre(AllOf(StartsWith("gemm_"), HasSubstr("tile64")), HasSubstr("tile128")));
}

TEST(KernelNames, AMangledNameGivesItsIdentifiers) {
  EXPECT_EQ(ShortKernelName("_ZN7library6launchILi128ENS_7RmsNormIDF16bEEEEvPT0_", 32),
            "launch<RmsNorm>");
}

TEST(KernelNames, AnyNamesFitAndStayDifferent) {
  const std::vector<std::string> pieces = {"a::",
                                           "kernel",
                                           "<",
                                           ">",
                                           "(",
                                           ")",
                                           ", ",
                                           "_",
                                           "float",
                                           "é",
                                           "_Z",
                                           "12",
                                           "Functor",
                                           " #2",
                                           "::{lambda(float)#1}",
                                           std::string(50, 'x'),
                                           "void ",
                                           "ééééééééééééééééééééééé"};
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const size_t most = 32 + random() % 60;
    std::vector<std::string> names(1);
    for (int i = 0; i < 12; ++i) {
      std::string name = names[random() % names.size()];
      for (size_t n = random() % 12; n > 0; --n) name += pieces[random() % pieces.size()];
      names.push_back(name);
    }
    const std::vector<std::string> shown = ShortKernelNames(names, most);
    EXPECT_EQ(std::set(shown.begin(), shown.end()).size(),
              std::set(names.begin(), names.end()).size())
        << seed;
    for (size_t i = 0; i < names.size(); ++i) {
      EXPECT_LE(shown[i].size(), most) << seed;
      EXPECT_EQ(ValidUtf8(shown[i]), shown[i]) << seed;
      EXPECT_TRUE(names[i].size() > most || shown[i] == names[i]) << seed;
    }
  }
}

}  // namespace
}  // namespace planetrace::report
