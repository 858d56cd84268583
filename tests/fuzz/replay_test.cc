#include <gtest/gtest.h>

#include <filesystem>

#include "proto/base/file.h"
#include "tests/fuzz/targets.h"

namespace planetrace {
namespace {

TEST(FuzzCorpus, NoInputBreaksItsParser) {
  const std::filesystem::path corpus = TEST_DATA "/../fuzz/corpus";
  for (const auto& [name, target] : FuzzTargets()) {
    int inputs = 0;
    for (const auto& entry : std::filesystem::directory_iterator(corpus / name)) {
      target(*ReadFile(entry.path(), 1 << 20));
      ++inputs;
    }
    EXPECT_GT(inputs, 0) << name;
  }
}

}  // namespace
}  // namespace planetrace
