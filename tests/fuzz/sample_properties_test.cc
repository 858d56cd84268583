// What must hold for any of py-spy's files: each sample is kept with its stack, or owned up to.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/fuzz/import_targets.h"

namespace planetrace {
namespace {

// One made-up recording of three processes, in both formats.
struct SpiedRun {
  std::string folded;
  std::string speedscope;
  std::map<std::string, uint64_t> stacks;  // As ImportOutcome has them.
};

SpiedRun RandomSpiedRun(std::mt19937& random) {
  static constexpr struct {
    const char* function;
    const char* file;
  } kFrames[] = {{"<module>", "train.py"},
                 {"Model.forward", "/my jobs (old)/model.py"},
                 {"_load", "<frozen importlib._bootstrap>"},
                 {"f(int, char (*)[2])", "kernel.cc"},
                 {"é", "C:/a.py"}};
  SpiedRun run;
  std::vector<std::string> profiles;
  for (int pid = 1; pid <= 3; ++pid) {
    std::vector<std::string> samples;
    for (size_t lines = 1 + random() % 4; lines > 0; --lines) {
      std::vector<size_t> indexes(1 + random() % 5);
      std::string stack;
      absl::StrAppend(&run.folded, "process ", pid, R"(:"python -c "a;b"";thread (7): Main)");
      for (size_t& index : indexes) {
        const auto& frame = kFrames[index = random() % std::size(kFrames)];
        absl::StrAppend(&run.folded, ";", frame.function, " (", frame.file, ":", index + 1, ")");
        absl::StrAppend(&stack, frame.function, "|", frame.file, "|", index + 1, ";");
      }
      const size_t count = 1 + random() % 20;
      absl::StrAppend(&run.folded, " ", count, "\n");
      samples.insert(samples.end(), count, absl::StrCat("[", absl::StrJoin(indexes, ","), "]"));
      run.stacks[stack] += count;
    }
    profiles.push_back(absl::StrCat(
        R"({"type":"sampled","name":"Process )", pid, R"( Thread 7 \"Main\"","unit":"seconds",)",
        R"("samples":[)", absl::StrJoin(samples, ","), R"(],"weights":[)",
        absl::StrJoin(std::vector<std::string>(samples.size(), "0.01"), ","), "]}"));
  }
  std::vector<std::string> frames;
  for (const auto& frame : kFrames) {
    frames.push_back(absl::StrCat(R"({"name":")", frame.function, R"(","file":")", frame.file,
                                  R"(","line":)", frames.size() + 1, "}"));
  }
  run.speedscope = absl::StrCat(
      R"({"$schema":"https://www.speedscope.app/file-format-schema.json","profiles":[)",
      absl::StrJoin(profiles, ","), R"(],"shared":{"frames":[)", absl::StrJoin(frames, ","), "]}}");
  return run;
}

int64_t SampledPs(const ImportOutcome& outcome) {
  int64_t sum_ps = 0;
  for (const ImportOutcome::Event& row : outcome.samples) sum_ps += row.duration_ps;
  return sum_ps;
}

TEST(SampleProperties, BothFormatsGiveEveryStackWithItsCountAndTime) {
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    const SpiedRun run = RandomSpiedRun(random);
    uint64_t count = 0;
    for (const auto& [stack, samples] : run.stacks) count += samples;
    for (const std::string& text : {run.folded, run.speedscope}) {
      SCOPED_TRACE(text);
      const absl::StatusOr<ImportOutcome> outcome = ImportBytes(text);
      ASSERT_TRUE(outcome.ok()) << outcome.status();
      EXPECT_EQ(outcome->stacks, run.stacks);
      EXPECT_EQ(SampledPs(*outcome), count * 10'000'000'000);
      EXPECT_EQ(outcome->manifest.hosts_size(), 3);
      EXPECT_TRUE(outcome->is_complete);
    }
  }
}

TEST(SampleProperties, CutFoldedStacksInventNothingAndAreOwnedUpTo) {
  std::mt19937 random(2);
  const SpiedRun run = RandomSpiedRun(random);
  for (size_t size = run.folded.find('\n') + 1; size < run.folded.size(); size += 3) {
    const std::string text = run.folded.substr(0, size);
    SCOPED_TRACE(text);
    const absl::StatusOr<ImportOutcome> outcome = ImportBytes(text);
    ASSERT_TRUE(outcome.ok()) << outcome.status();
    for (const auto& [stack, count] : outcome->stacks) ASSERT_LE(count, run.stacks.at(stack));
    // A cut in a line's count or after it leaves a valid file.
    const size_t count_at = run.folded.rfind(' ', run.folded.find('\n', size - 1)) + 1;
    ASSERT_EQ(outcome->is_complete, size > count_at);
  }
}

TEST(SampleProperties, CutSpeedscopeIsCalledSo) {
  std::mt19937 random(3);
  const std::string text = RandomSpiedRun(random).speedscope;
  for (size_t size = text.find("profiles"); size < text.size(); size += 5) {
    const absl::Status status = ImportBytes(text.substr(0, size)).status();
    ASSERT_NE(status.message().find("speedscope profile that is cut short"), std::string::npos)
        << size << status;
  }
}

TEST(SampleProperties, DamageAnywhereLeavesTheAccountRight) {
  constexpr absl::string_view kPoison("\"{}[],:;() \n-e9\xff\0", 17);
  std::mt19937 random(4);
  int readable = 0;
  for (int round = 0; round < 200; ++round) {
    const SpiedRun run = RandomSpiedRun(random);
    std::string text = round % 2 == 0 ? run.folded : run.speedscope;
    text.replace(random() % text.size(), random() % 4, random() % 12,
                 kPoison[random() % kPoison.size()]);
    readable += ImportBytes(text).ok() ? 1 : 0;  // It aborts if the account is wrong.
  }
  EXPECT_GT(readable, 80);
}

}  // namespace
}  // namespace planetrace
