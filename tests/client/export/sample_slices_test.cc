// Samples in the exports to timeline viewers.
#include <rapidjson/document.h>

#include <fstream>
#include <random>

#include "absl/strings/str_join.h"
#include "client/export/chrome_export.h"
#include "client/export/spill.h"
#include "client/export/xspace_export.h"
#include "client/import/inputs.h"
#include "proto/xplane.pb.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

struct DrawnSlice {
  int64_t start_us = 0;
  int64_t us = 0;
  std::string name;

  bool operator==(const DrawnSlice&) const = default;
};

std::string ContentOf(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// In the order of the files.
std::vector<DrawnSlice> SlicesOfXSpace(MadeJob& job, uint64_t max_bytes = kMaxXSpaceBytes) {
  std::vector<DrawnSlice> slices;
  const XSpaceFiles files = *ExportXSpace(job.session(), job.scratch() / "a.xplane.pb", max_bytes);
  for (const std::filesystem::path& path : files.paths) {
    tensorflow::profiler::XSpace space;
    EXPECT_TRUE(space.ParseFromString(ContentOf(path)));
    for (const auto& plane : space.planes()) {
      for (const auto& line : plane.lines()) {
        EXPECT_THAT(line.display_name(), testing::EndsWith("(samples)"));
        for (const auto& event : line.events()) {
          slices.push_back({event.offset_ps() / 1'000'000, event.duration_ps() / 1'000'000,
                            plane.event_metadata().at(event.metadata_id()).name()});
        }
      }
    }
  }
  return slices;
}

// In the order that a viewer sorts them into.
std::vector<DrawnSlice> SlicesOfJson(MadeJob& job) {
  EXPECT_TRUE(ExportChrome(job.session(), job.scratch() / "a.json").ok());
  rapidjson::Document trace;
  trace.Parse(ContentOf(job.scratch() / "a.json").c_str());
  std::vector<DrawnSlice> slices;
  for (const auto& event : trace["traceEvents"].GetArray()) {
    if (event["ph"] != "X") continue;
    slices.push_back({std::llround(event["ts"].GetDouble()), std::llround(event["dur"].GetDouble()),
                      event["name"].GetString()});
  }
  std::stable_sort(slices.begin(), slices.end(), [](const DrawnSlice& a, const DrawnSlice& b) {
    return std::tie(a.start_us, b.us) < std::tie(b.start_us, a.us);
  });
  return slices;
}

std::string StackAt(const std::vector<DrawnSlice>& slices, int64_t time_us) {
  std::vector<std::string> names;
  for (const DrawnSlice& slice : slices) {
    if (slice.start_us <= time_us && time_us < slice.start_us + slice.us)
      names.push_back(slice.name);
  }
  return absl::StrJoin(names, ";");
}

TEST(SampleSlices, FramesGoOnAcrossRowsChunksAndShortGaps) {
  MadeJob job;
  job.AddRank(0);
  job.AddSamples(0, 10'000, "/a/job.py:1:30 main;/a/job.py:5:7 load", Blocked("read"));
  job.Flush();
  job.AddSamples(20'000, 10'000, "/a/job.py:1:30 main;/lib/libz.so deflate");
  job.AddSamples(900'000, 10'000, "/a/job.py:1:30 main");
  EXPECT_THAT(SlicesOfXSpace(job), ElementsAre(DrawnSlice{0, 30'000, "main (job.py:30)"},
                                               DrawnSlice{0, 10'000, "load (job.py:7)"},
                                               DrawnSlice{0, 10'000, "blocked in read"},
                                               DrawnSlice{20'000, 10'000, "deflate (libz.so)"},
                                               DrawnSlice{20'000, 10'000, "running"},
                                               DrawnSlice{900'000, 10'000, "main (job.py:30)"},
                                               DrawnSlice{900'000, 10'000, "running"}));
}

TEST(SampleSlices, EveryInstantShowsTheStackThatWasSampled) {
  std::mt19937 random(1);
  for (int round = 0; round < 5; ++round) {
    MadeJob job;
    job.AddRank(0);
    std::vector<std::string> expected;
    std::vector<uint32_t> lines;
    for (int64_t row = 0; row < 100; ++row) {
      lines.resize(random() % (lines.size() + 1));
      for (uint32_t calls = random() % 4; calls > 0; --calls) lines.push_back(1 + random() % 2);
      std::string stack;
      std::string& shown = expected.emplace_back();
      for (const uint32_t line : lines) {
        absl::StrAppend(&stack, "a.py:1:", line, " f;");
        absl::StrAppend(&shown, "f (a.py:", line, ");");
      }
      shown += "running";
      job.AddSamples(row * 1000, 1000, stack);
      if (random() % 20 == 0) job.Flush();
    }
    const std::vector<DrawnSlice> whole = SlicesOfXSpace(job);
    const std::vector<DrawnSlice> split = SlicesOfXSpace(job, 2000);
    EXPECT_EQ(SlicesOfJson(job), whole);
    for (int64_t row = 0; row < 100; ++row) {
      ASSERT_EQ(StackAt(whole, row * 1000 + 500), expected[row]);
      ASSERT_EQ(StackAt(split, row * 1000 + 500), expected[row]);
    }
  }
}

TEST(SampleSlices, VeryDeepStackKeepsItsEnds) {
  MadeJob job;
  job.AddRank(0);
  std::string stack = "a.py:1:1 first;";
  for (int i = 0; i < 20'000; ++i) stack += "a.py:2:2 again;";
  job.AddSamples(0, 1000, stack + "a.py:3:3 last");
  const std::vector<DrawnSlice> slices = SlicesOfXSpace(job);
  ASSERT_EQ(slices.size(), 250);
  EXPECT_EQ(slices[0].name, "first (a.py:1)");
  EXPECT_EQ(slices[200].name, "(more frames)");
  EXPECT_EQ(slices[248].name, "last (a.py:3)");
}

TEST(SampleSlices, AreNoOperatorsWhenTheExportIsReadAgain) {
  MadeJob job;
  job.AddRank(0);
  job.Add(LineKind::kTorch, 0, 5, "aten::mm");
  job.AddSamples(0, 1000, "a.py:1:1 main;libtorch.so at::native::mm");
  ASSERT_TRUE(ExportXSpace(job.session(), job.scratch() / "a.xplane.pb").ok());
  ASSERT_TRUE(ExportChrome(job.session(), job.scratch() / "a.json").ok());
  for (const char* name : {"a.xplane.pb", "a.json"}) {
    Session again = *OpenInputs({(job.scratch() / name).string()});
    EXPECT_THAT(Rows(Draft(**Scan(again), {.view = "scopes"}), {"name"}), ElementsAre("aten::mm"));
    EXPECT_THAT(again.Shortfalls(), IsEmpty());
  }
}

TEST(Spill, OverwritesBytesInMemoryAndOnDisk) {
  const TemporaryFolder folder = *TemporaryFolder::Create();
  Spill spill(folder.path());
  Spill::Buffer& buffer = *spill.NewBuffer();
  Spill::Buffer& filler = *spill.NewBuffer();
  for (const char* piece : {"abc", "def"}) {
    spill.Append(buffer, piece);
    spill.Append(filler, std::string(16 << 20, ' '));
    spill.Trim();
  }
  spill.Append(buffer, "ghi");
  spill.Overwrite(buffer, 1, "BC");
  spill.Overwrite(buffer, 3, "D");
  spill.Overwrite(buffer, 7, "H");
  const std::unique_ptr<OutputFile> output = *OutputFile::Create(folder.path() / "out");
  Progress progress("", 0);
  ASSERT_TRUE(spill.MoveTo(buffer, *output, progress).ok() && output->Commit().ok());
  EXPECT_EQ(ContentOf(folder.path() / "out"), "aBCDefgHi");
}

}  // namespace
}  // namespace planetrace::report
