#include <gmock/gmock.h>

#include <cstring>
#include <set>

#include "server/convert/process_converter.h"
#include "server/convert/slice.h"
#include "server/recording/process_outcome.h"
#include "tests/server/row_texts.h"
#include "tests/support/record_bytes.h"

namespace planetrace {
namespace {

using abi::RecordType;
using testing::ElementsAre;
using testing::UnorderedElementsAre;

// Feeds hand-made records to a converter whose ticks are nanoseconds, with a window of 100 to 1000.
class Converter : public testing::Test, public PlaneOutput {
 protected:
  Converter() {
    const uint32_t size = 1;
    memcpy(&names_[abi::kNameAlignment], &size, sizeof size);
    names_[abi::kNameAlignment + sizeof size] = 's';
    now_ns = 2000;
    converter_.SetSelections({&selection_, 1});
  }

  static std::string Short(RecordType type, uint16_t depth, uint64_t ticks) {
    return ShortRecord(type, depth, ticks);
  }
  static std::string Wide(RecordType type, uint64_t ticks, uint64_t id, const std::string& name) {
    return WideRecordOf(type, ticks, id, name);
  }
  static std::string Work(abi::GpuActivity work, uint64_t start, uint64_t end) {
    work.head = {RecordType::kGpuActivity, abi::Track::kScopes, 0, sizeof work, start};
    work.name_id = 1;
    work.end_ns = end;
    return BytesOf(work);
  }
  static std::string Device(uint32_t id) {
    const abi::RecordHead head{RecordType::kGpuDevice, abi::Track::kScopes, 0,
                               sizeof(abi::GpuDevice)};
    return BytesOf(abi::GpuDevice{.head = head, .name_id = 1, .id = id, .is_visible = 1});
  }

  void Add(const std::string& records, uint32_t writer = 0) {
    ASSERT_TRUE(converter_.Add(writer, 40 + writer, records).ok());
  }
  std::vector<std::string> Finish() {
    converter_.Finish(now_ns);
    return rows_;
  }

  void Deliver(ConvertedChunk converted) override {
    const std::optional<Slice> slice = Slice::For(converted, selection_, {100, 1000});
    if (!slice) return;
    planes_.insert(converted.chunk.plane_name);
    AppendRowTexts(slice->CopyFrom(converted.chunk), 0, 1, rows_);
  }
  void Count(Irregularity kind, Selection /*needs*/, std::optional<Span> /*span*/) override {
    ++counts_[kind];
  }

  Selection selection_{.level = 2, .tracers = 0xffff};
  std::vector<std::string> rows_;
  std::set<std::string> planes_;
  std::map<Irregularity, uint64_t> counts_;
  std::string names_ = std::string(64, '\0');
  ProcessConverter converter_{*this, names_, testing::TempDir()};
};

TEST_F(Converter, CutsAtBothEdgesOfTheWindow) {
  Add(Short(RecordType::kBegin, 0, 10) + Short(RecordType::kBegin, 1, 20) +
      Short(RecordType::kEnd, 1, 30) + Short(RecordType::kBegin, 1, 40) +
      Short(RecordType::kEnd, 1, 200) + Short(RecordType::kBegin, 1, 900) +
      Short(RecordType::kBegin, 2, 1100));
  EXPECT_THAT(Finish(), ElementsAre("s 100-1000 cut=start and stop", "s 100-200 cut=start",
                                    "s 900-1000 cut=stop"));
}

TEST_F(Converter, AnEndWhoseBeginWasDroppedClosesNothing) {
  Add(Short(RecordType::kBegin, 0, 100) + Short(RecordType::kBegin, 1, 110) +
      Short(RecordType::kGap, 1, 120) + Short(RecordType::kEnd, 1, 300) +
      Short(RecordType::kEnd, 0, 400));
  EXPECT_THAT(Finish(), ElementsAre("s 100-400", "s 110-120 cut=lost end"));
}

TEST_F(Converter, CarriesOpenScopesAndTheirStatsAcrossChunks) {
  Add(Wide(RecordType::kWideBegin, 100, 0, "long#k=v#") +
      Wide(RecordType::kRangeStart, 105, 5, "r"));
  for (int i = 0; i < 3; ++i) {
    Add(Short(RecordType::kBegin, 1, 200 + i) + Short(RecordType::kEnd, 1, 201 + i));
    converter_.Flush();
  }
  Add(Short(RecordType::kEnd, 0, 500) + Wide(RecordType::kRangeEnd, 600, 5, ""));
  EXPECT_THAT(Finish(), UnorderedElementsAre("s 200-201", "s 201-202", "s 202-203",
                                             "long 100-500 k=v", "r 105-600"));
}

TEST_F(Converter, ARangesEndMayBeReadBeforeItsStart) {
  Add(Wide(RecordType::kRangeEnd, 300, 9, ""), 1);
  Add(Wide(RecordType::kRangeStart, 200, 9, "r"), 0);
  EXPECT_THAT(Finish(), ElementsAre("r 200-300"));
}

TEST_F(Converter, RangesThatNeverEndAreDeliveredBeforeTheStop) {
  const size_t count = ChunkBuilder::kMaxRows + 10;
  for (size_t id = 1; id <= count; ++id) Add(Wide(RecordType::kRangeStart, 200, id, "leak"));
  EXPECT_EQ(rows_.size(), ChunkBuilder::kMaxRows);
  EXPECT_EQ(Finish().size(), count);
}

TEST_F(Converter, ManyOpenScopesStayOpenAndTooManyAreReported) {
  const auto open_on = [this](uint32_t writer) {
    std::string records;
    for (uint16_t depth = 0; depth < 1000; ++depth) records += Short(RecordType::kBegin, depth, 10);
    Add(records, writer);
  };
  now_ns = 50;  // Before the window.
  for (uint32_t writer = 0; writer < 80; ++writer) open_on(writer);
  converter_.Flush();
  EXPECT_EQ(converter_.OpenEvents().chunk.RowCount(), 80'000);
  EXPECT_EQ(counts_[Irregularity::kTooManyOpen], 0);
  for (uint32_t writer = 80; writer < 330; ++writer) open_on(writer);
  EXPECT_EQ(counts_[Irregularity::kTooManyOpen], 1);
  EXPECT_LT(converter_.OpenEvents().chunk.RowCount(), 80'000);
}

TEST_F(Converter, ATracerThatStopsLeavesNothingOpenForItsNextRun) {
  const auto call = [](RecordType type, uint64_t ticks, const std::string& name) {
    return WideRecordOf(type, ticks, 0, name, {.track = abi::Track::kPython});
  };
  Add(Short(RecordType::kBegin, 0, 110) + call(RecordType::kWideBegin, 120, "left open"), 0);
  Add(Wide(RecordType::kTracerStopped, 200, static_cast<int>(abi::Source::kPython), ""), 1);
  converter_.EndRound();
  // Written before the stop, but read after it.
  Add(call(RecordType::kWideBegin, 130, "ended") + call(RecordType::kWideEnd, 190, ""), 2);
  Add(call(RecordType::kWideBegin, 300, "next run"), 3);
  converter_.EndRound();
  EXPECT_THAT(Finish(),
              UnorderedElementsAre("s 110-1000 cut=stop", "left open 120-200 cut=lost end",
                                   "ended 130-190", "next run 300-1000 cut=stop"));
}

TEST_F(Converter, StepsStopWithTheTorchTracerOnlyIfTheyNameNoOrigin) {
  const auto step_then_stop = [this](uint64_t ticks, const WideOptions& options) {
    Add(WideRecordOf(RecordType::kWideBegin, ticks, 0, "step#step_num=1#", options));
    Add(Wide(RecordType::kTracerStopped, ticks + 50, static_cast<int>(abi::Source::kTorch), ""), 1);
    converter_.EndRound();
    converter_.EndRound();
  };
  step_then_stop(200, {.track = abi::Track::kSteps});
  step_then_stop(300, {.track = abi::Track::kSteps, .key = "origin", .text = "optimizer"});
  EXPECT_THAT(Finish(), ElementsAre("step 200-250 step_num=1 _r=1 cut=lost end",
                                    "step 300-1000 step_num=1 _r=1 origin=optimizer cut=stop"));
}

TEST_F(Converter, TheJobsOwnStepsReplaceThoseThatTheAgentInfers) {
  const WideOptions inferred{.track = abi::Track::kSteps, .key = "origin", .text = "optimizer"};
  Add(WideRecordOf(RecordType::kRangeStart, 110, 9, "step#step_num=1#", inferred), 1);
  Add(Wide(RecordType::kWideBegin, 200, 0, "own#step_num=7#") +
      WideRecordOf(RecordType::kInstant, 240, 210, "forward", {.track = abi::Track::kPhases}) +
      Wide(RecordType::kRangeEnd, 250, 9, "") +
      WideRecordOf(RecordType::kWideBegin, 250, 0, "step#step_num=2#", inferred) +
      Short(RecordType::kEnd, 0, 300));
  EXPECT_THAT(Finish(), UnorderedElementsAre("own 200-300 step_num=7 _r=1", "forward 210-240"));
}

TEST_F(Converter, RefusesMalformedRecords) {
  std::string overlong = Wide(RecordType::kInstant, 200, 0, "name");
  overlong[sizeof(abi::RecordHead) + offsetof(abi::WideBody, name)] = 100;
  const std::string malformed[] = {
      "short",
      overlong,
      BytesOf(abi::RecordHead{RecordType::kBegin, abi::Track::kScopes, 0, 999}),
      BytesOf(abi::RecordHead{RecordType::kEnd, static_cast<abi::Track>(abi::kTracks)}),
      BytesOf(abi::RecordHead{RecordType::kInstant, abi::Track::kScopes, 0, 0}),
      BytesOf(abi::RecordHead{RecordType::kGpuActivity, abi::Track::kScopes, 0, 16}),
      BytesOf(abi::RecordHead{}),
      BytesOf(abi::RecordHead{static_cast<RecordType>(99), abi::Track::kScopes, 0, 8}),
      BytesOf(abi::RecordHead{static_cast<RecordType>(99), abi::Track::kScopes, 0, 17}) + "x",
      BytesOf(abi::RecordHead{static_cast<RecordType>(99), abi::Track::kScopes, 0, 24})};
  for (const std::string& record : malformed) EXPECT_FALSE(converter_.Add(0, 1, record).ok());
  EXPECT_THAT(Finish(), ElementsAre());
}

TEST_F(Converter, SkipsAndCountsWhatANewerAgentAdds) {
  Add(Short(RecordType::kBegin, 0, 200) + Short(static_cast<RecordType>(9), 0, 210) +
      Wide(static_cast<RecordType>(31), 220, 0, "new") +
      Wide(static_cast<RecordType>(200), 230, 0, "newer") +
      Work({.kind = static_cast<abi::GpuKind>(77)}, 240, 250) + Short(RecordType::kEnd, 0, 300));
  EXPECT_THAT(Finish(), ElementsAre("s 200-300"));
  const abi::Header account{};
  v1::Process process;
  DescribeOutcome({.irregular = counts_}, &account, process);
  EXPECT_EQ(process.dropped(), 4);
  EXPECT_EQ(process.status(), "partial");
}

TEST_F(Converter, WorkOnAnUnknownDeviceIsOnNoGpusPlane) {
  Add(Device(0) + Device(1) +
      Work({.device = abi::kNoId, .context = 5, .kind = abi::GpuKind::kWait}, 200, 300) +
      Work({.device = 4000, .context = 6, .kind = abi::GpuKind::kKernel}, 400, 500));
  EXPECT_THAT(Finish(), ElementsAre("s 200-300", "s 400-500"));
  EXPECT_THAT(planes_, ElementsAre("/host:CPU"));
  EXPECT_EQ(counts_[Irregularity::kWithoutDevice], 2);
}

TEST_F(Converter, AWaitIsOnTheDeviceOfItsContextsWork) {
  Add(Device(0) + Device(1) +
      Work({.device = abi::kNoId, .context = 5, .kind = abi::GpuKind::kWait}, 200, 300) +
      Work({.device = 1, .context = 5, .kind = abi::GpuKind::kKernel}, 400, 500));
  EXPECT_EQ(Finish().size(), 2);
  EXPECT_THAT(planes_, ElementsAre("/device:GPU:1"));
  EXPECT_EQ(counts_[Irregularity::kWithoutDevice], 0);
}

TEST_F(Converter, AProcessThatSeesOneDeviceCanOnlyMeanThatOne) {
  Add(Device(3) + Work({.device = abi::kNoId, .kind = abi::GpuKind::kWait}, 200, 300));
  EXPECT_EQ(Finish().size(), 1);
  EXPECT_THAT(planes_, ElementsAre("/device:GPU:3"));
}

}  // namespace
}  // namespace planetrace
