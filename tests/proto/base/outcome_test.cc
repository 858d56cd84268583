#include "proto/base/outcome.h"

#include <gtest/gtest.h>

namespace planetrace {
namespace {

TEST(Outcome, TheWorstStatusStaysInEitherOrder) {
  const std::vector<std::string> mildest_first = {kSkipped, kPartial, kFailed};
  for (size_t first = 0; first < mildest_first.size(); ++first) {
    for (size_t second = 0; second < mildest_first.size(); ++second) {
      v1::Process process;
      process.set_status(kComplete);
      Degrade(process, mildest_first[first], "one");
      Degrade(process, mildest_first[second], "two");
      EXPECT_EQ(process.status(), mildest_first[std::max(first, second)]);
      EXPECT_EQ(process.reason(), "one; two");
    }
  }
}

}  // namespace
}  // namespace planetrace
