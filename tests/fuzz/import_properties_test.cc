// What must hold for any damage to a profile: it costs only what it touches, and is owned up to.
#include <gmock/gmock.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/import/imported_jobs.h"
#include "client/import/trace/trace_time.h"
#include "proto/xplane.pb.h"
#include "tests/fuzz/import_targets.h"

namespace planetrace {
namespace {

using Events = std::vector<ImportOutcome::Event>;
using testing::IsSupersetOf;

// Event i is named "op{i}", lasts i + 10 microseconds, and is laid out as one of three writers do.
std::string EventJson(int i) {
  const std::string name = absl::StrCat(R"("name": "op{)", i, R"(}")");
  const std::string place = absl::StrCat(R"("pid": 7, "tid": 7, "ts": )",
                                         1700000000000000 + 100 * i, R"(.25, "dur": )", i + 10);
  const std::string args = R"("args": {"name": "x", "Input Dims": [[2, 3], []], "Ev Idx": 4})";
  if (i % 3 == 0)
    return absl::StrCat("{\n \"ph\": \"X\", ", name, ", ", place, ",\n ", args, "\n}");
  if (i % 3 == 1) return absl::StrCat("{", name, R"(, "ph": "X", )", place, "}");
  return absl::StrCat("{", args, ", ", name, ", ", place, R"(, "ph": "X"})");
}

void SetArgument(std::string& event, bool is_last, const std::string& value) {
  const std::string key = is_last ? R"("Ev Idx": )" : R"("Input Dims": )";
  event.replace(event.find(key) + key.size(), is_last ? 1 : std::strlen("[[2, 3], []]"), value);
}

std::vector<std::string> EventJsons(int count) {
  std::vector<std::string> events(count);
  for (int i = 0; i < count; ++i) events[i] = EventJson(i);
  return events;
}

Events FirstEvents(size_t count, int except = -1) {
  Events events;
  for (int i = 0; i < static_cast<int>(count); ++i) {
    if (i != except) events.push_back({absl::StrCat("op{", i, "}"), (i + 10) * int64_t{1'000'000}});
  }
  std::sort(events.begin(), events.end());
  return events;
}

std::string TraceOf(const std::vector<std::string>& events) {
  return absl::StrCat(R"({"schemaVersion": 1, "traceEvents": [)", absl::StrJoin(events, ",\n"),
                      R"(], "distributedInfo": {"rank": 3}})");
}

std::string Gzip(std::string text) {
  z_stream stream{};
  deflateInit2(&stream, 1, Z_DEFLATED, MAX_WBITS + 16, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

TEST(TraceProperties, CutAtAnyByteGivesTheWholeEventsBeforeIt) {
  const std::vector<std::string> events = EventJsons(3);
  const std::string trace = TraceOf(events);
  for (size_t size = 1; size < trace.size(); ++size) {
    size_t whole = 0;
    bool is_in_event = false;
    for (const std::string& event : events) {
      const size_t start = trace.find(event);
      whole += start + event.size() <= size ? 1 : 0;
      is_in_event = is_in_event || (start < size && size < start + event.size());
    }
    SCOPED_TRACE(trace.substr(0, size));
    const absl::StatusOr<ImportOutcome> outcome = ImportBytes(trace.substr(0, size));
    ASSERT_EQ(outcome.ok(), whole > 0);
    if (whole == 0) continue;
    ASSERT_EQ(outcome->events, FirstEvents(whole));
    ASSERT_EQ(outcome->dropped, is_in_event ? 1 : 0);
    ASSERT_FALSE(outcome->is_complete);
  }
}

TEST(TraceProperties, GzipCutAtAnyByteGivesMoreTheLaterTheCut) {
  const std::string packed = Gzip(TraceOf(EventJsons(12)));
  size_t most = 0;
  for (size_t size = 1; size < packed.size(); ++size) {
    const absl::StatusOr<ImportOutcome> outcome = ImportBytes(packed.substr(0, size));
    ASSERT_GE(outcome.ok() ? outcome->events.size() : 0, most) << size;
    if (!outcome.ok()) continue;
    most = outcome->events.size();
    ASSERT_EQ(outcome->events, FirstEvents(most));
    ASSERT_FALSE(outcome->is_complete);
  }
  EXPECT_EQ(most, 12);
}

TEST(TraceProperties, DamageToOneEventSparesTheOthersAndTheAccountAddsUp) {
  constexpr int kCount = 6;
  constexpr absl::string_view kPoison("\"\\{}[],:x\0", 10);
  std::mt19937 random(1);
  for (int round = 0; round < 400; ++round) {
    std::vector<std::string> events = EventJsons(kCount);
    const int victim = static_cast<int>(random() % kCount);
    std::string& text = events[victim];
    const size_t at = random() % text.size();
    const size_t removed = round % 4 == 0 ? 0 : round % 4 == 1 ? 1 : 1 + random() % 30;
    text.replace(at, removed, round % 4 == 3 ? 0 : 1, kPoison[random() % kPoison.size()]);
    SCOPED_TRACE(TraceOf(events));
    const absl::StatusOr<ImportOutcome> outcome = ImportBytes(TraceOf(events));
    ASSERT_TRUE(outcome.ok()) << outcome.status();
    EXPECT_THAT(outcome->events, IsSupersetOf(FirstEvents(kCount, victim)));
    // A stray brace can split an event in two, and then both halves count.
    EXPECT_GE(outcome->events.size() + outcome->dropped, kCount);
    EXPECT_LE(outcome->events.size() + outcome->dropped, kCount + 1);
    EXPECT_EQ(outcome->manifest.hosts(0).processes(0).rank(), 3);
  }
}

TEST(TraceProperties, DamageToAnArgumentNeverCostsItsEvent) {
  const std::vector<std::string> values = {"",
                                           "1,5",
                                           "inf",
                                           "-nan",
                                           "N/A",
                                           R"("a"b")",
                                           R"("C:\dir")",
                                           R"("open)",
                                           "[1, 2",
                                           "[1, inf]",
                                           "{1: 2}",
                                           "'x'",
                                           "1 2",
                                           "0x1f",
                                           R"(""[0]"")",
                                           "1e999",
                                           "<obj at 0x1>",
                                           R"({"a": )",
                                           R"("{"k": "v", "n": 1}")",
                                           std::string(300, '[') + std::string(300, ']')};
  for (const std::string& value : values) {
    for (const bool is_last : {false, true}) {
      for (const int victim : {0, 2, 3}) {
        std::vector<std::string> events = EventJsons(4);
        SetArgument(events[victim], is_last, value);
        SCOPED_TRACE(events[victim]);
        const absl::StatusOr<ImportOutcome> outcome = ImportBytes(TraceOf(events));
        ASSERT_TRUE(outcome.ok());
        EXPECT_EQ(outcome->events, FirstEvents(4));
        EXPECT_TRUE(outcome->is_complete);
      }
    }
  }
}

TEST(TraceProperties, EventsReadAlikeWhereverTheReadersBlocksEnd) {
  std::vector<std::string> events = EventJsons(1500);
  for (size_t i = 0; i < events.size(); i += 7) {
    if (i % 3 != 1) SetArgument(events[i], /*is_last=*/true, "4,5");
  }
  events[700].insert(1, std::string(200'000, ' '));
  for (const size_t padding : {0, 1, 37, 101}) {
    const absl::StatusOr<ImportOutcome> outcome =
        ImportBytes(TraceOf(events).insert(1, padding, ' '));
    EXPECT_EQ(outcome->events, FirstEvents(events.size()));
    EXPECT_TRUE(outcome->is_complete);
  }
}

TEST(TraceProperties, BeginsAndEndsPairUpInAnyOrder) {
  std::vector<std::string> halves;
  for (int i = 0; i < 20; ++i) {
    const std::string place = absl::StrCat(R"(, "pid": 1, "tid": )", i % 2, R"(, "ts": )");
    // On each thread, later events lie around earlier ones.
    halves.push_back(
        absl::StrCat(R"({"ph": "B", "name": "op{)", i, "}\"", place, 100 - (i + 10) / 2.0, "}"));
    halves.push_back(absl::StrCat(R"({"ph": "E")", place, 100 + (i + 10) / 2.0, "}"));
  }
  std::mt19937 random(2);
  for (int round = 0; round < 20; ++round) {
    std::shuffle(halves.begin(), halves.end(), random);
    EXPECT_EQ(ImportBytes(TraceOf(halves))->events, FirstEvents(20));
  }
}

TEST(TraceProperties, TimeIsExactWhereverItsPointStands) {
  std::mt19937_64 random(3);
  for (int round = 0; round < 1000; ++round) {
    const auto ns = static_cast<int64_t>(random() % 2'000'000'000'000'000'000);
    const std::string digits = absl::StrCat(ns);
    const int point = 1 + static_cast<int>(random() % digits.size());
    const std::string text = absl::StrCat(digits.substr(0, point), ".", digits.substr(point), "0e",
                                          static_cast<int>(digits.size()) - point - 3);
    ASSERT_EQ(ParsePicoseconds(text), absl::int128(ns) * 1000) << text;
  }
  for (const char* text : {"", "-", ".", "1e", "e1", "nan", "inf", "1 2", "1e30", "0x10"}) {
    EXPECT_FALSE(ParsePicoseconds(text)) << text;
  }
}

std::string TwoPlaneSpace() {
  tensorflow::profiler::XSpace space;
  for (int i = 0; i < 10; ++i) {
    if (i % 5 == 0) space.add_planes()->set_name(i == 0 ? "/host:CPU" : "/device:GPU:0");
    tensorflow::profiler::XPlane& plane = *space.mutable_planes(i / 5);
    if (i % 5 == 0) plane.add_lines()->set_name("Stream #1");
    (*plane.mutable_event_metadata())[i + 1].set_name(absl::StrCat("op{", i, "}"));
    tensorflow::profiler::XEvent& event = *plane.mutable_lines(0)->add_events();
    event.set_metadata_id(i + 1);
    event.set_offset_ps(i * int64_t{100'000'000});
    event.set_duration_ps((i + 10) * int64_t{1'000'000});
  }
  return space.SerializeAsString();
}

TEST(XSpaceProperties, CutAtAnyByteGivesTheEventsBeforeItUnderTrueOrLostNames) {
  const std::string space = TwoPlaneSpace();
  size_t most = 0;
  int complete = 0;
  for (size_t size = 1; size < space.size(); ++size) {
    const absl::StatusOr<ImportOutcome> outcome = ImportBytes(space.substr(0, size));
    ASSERT_GE(outcome.ok() ? outcome->events.size() : 0, most) << size;
    if (!outcome.ok()) continue;
    most = outcome->events.size();
    complete += outcome->is_complete ? 1 : 0;
    for (const auto& [name, duration_ps] : outcome->events) {
      const int64_t i = duration_ps / 1'000'000 - 10;
      EXPECT_LT(i, most);
      EXPECT_THAT(name, testing::AnyOf(absl::StrCat("op{", i, "}"),
                                       absl::StrCat("(lost name ", i + 1, ")")));
    }
  }
  EXPECT_EQ(most, 10);
  EXPECT_EQ(complete, 1);  // A cut exactly between two planes leaves a sound file.
}

TEST(XSpaceProperties, DamageInsideTheSecondPlaneSparesTheFirst) {
  const std::string space = TwoPlaneSpace();
  for (size_t at = space.find("/device"); at < space.size(); ++at) {
    std::string damaged = space;
    damaged[at] = at % 2 == 0 ? '\xff' : '\0';
    const absl::StatusOr<ImportOutcome> outcome = ImportBytes(damaged);
    ASSERT_TRUE(outcome.ok()) << at << outcome.status();
    EXPECT_THAT(outcome->events, IsSupersetOf(FirstEvents(5))) << at;
  }
}

// Each round makes jobs that differ in one way, and files their ranks in one of several layouts.
TEST(JobProperties, JobsAreToldApartAndNoneIsSplit) {
  constexpr int64_t kSecondNs = 1'000'000'000;
  std::mt19937 random(4);
  for (int round = 0; round < 500; ++round) {
    const int jobs = 1 + static_cast<int>(random() % 3);
    const int ranks = 2 + static_cast<int>(random() % 7);
    const auto difference = random() % 6;
    const bool has_rank_folders = random() % 2 == 0;
    const bool has_wrong_clock = difference != 1 && random() % 2 == 0;
    std::vector<JobClues> processes;
    for (int job = 0; job < jobs; ++job) {
      const std::string letter(1, static_cast<char>('a' + job));
      for (int rank = 0; rank < ranks; ++rank) {
        const int64_t start_ns = 1'700'000'000 * kSecondNs + static_cast<int64_t>(random() % 1000) +
                                 (difference == 1 ? 30 * kSecondNs * job : 0) +
                                 (has_wrong_clock && rank == 1 ? 3600 * kSecondNs : 0);
        processes.push_back(
            {.rank = rank,
             .world_size = ranks + (difference == 0 ? job : 0),
             .job_name = difference == 2 ? letter : "",
             .process_groups = difference == 3 ? letter : "",
             .machine = absl::StrCat("node", rank / 2),
             .path = absl::StrCat("out/", difference == 4 ? letter : "all", "/",
                                  has_rank_folders ? absl::StrCat("rank", rank, "/") : "",
                                  difference == 5 ? letter : "t", random(), ".json"),
             .start_ns = start_ns,
             .stop_ns = start_ns + kSecondNs});
      }
    }
    const std::vector<std::string> names = NameJobs(processes);
    for (size_t a = 0; a < names.size(); ++a) {
      for (size_t b = 0; b < a; ++b) {
        ASSERT_EQ(names[a] == names[b], a / ranks == b / ranks)
            << "round " << round << ": " << absl::StrJoin(names, " ");
      }
    }
  }
}

}  // namespace
}  // namespace planetrace
