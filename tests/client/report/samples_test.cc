// The code view and the findings, from stack samples.
#include <numeric>
#include <random>

#include "absl/strings/str_join.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

constexpr char kThreadMain[] = "/lib/python3/threading.py:1:2 _bootstrap_inner;";
constexpr int kHelperThread = 101;

Sample WaitsForGil(uint32_t holder) {
  return {.activity = ThreadActivity::kWaitingForGil, .gil_holder = holder};
}

// The parts of one cell, in microseconds.
std::string PartsOfRow(const Report& report, size_t row, const char* column) {
  const Table& table = report.tables[0];
  return absl::StrJoin(table.PartsOf(table.rows.at(row).cells[table.Find(column)]), " ",
                       [](std::string* out, const Part& part) {
                         absl::StrAppend(out, part.name, "=", part.ns / 1000);
                       });
}

// `depth` frames of a package that only pass a call on.
std::string Wrappers(int depth, int package = 0) {
  std::string stack;
  for (int i = 0; i < depth; ++i) {
    absl::StrAppend(&stack, "site-packages/p", package, ".py:", i + 1, ":", i + 1, " _wrap;");
  }
  return stack;
}

TEST(SampledCode, HasLinesStatesRanksAndNoCallCounts) {
  MadeJob job;
  for (const int rank : {0, 1, 3}) {
    job.AddRank(rank);
    job.AddSamples(0, 4000, "a.py:1:5 main;a.py:8:9 pack;/lib/libz.so deflate");
    job.AddSamples(4000, 2000, "a.py:1:6 main", Blocked("futex"));
  }
  job.AddSamples(6000, 3000, "a.py:1:6 main", WaitsForGil(kHelperThread));
  job.AddSamples(6000, 3000, "a.py:20:21 hog", {}, kHelperThread, "uploader");
  const Report report = job.View({.view = "code"});
  EXPECT_THAT(
      Rows(report, {"name", "count", "total", "self", "p99", "max", "ranks", "source", "samples"}),
      ElementsAre("a.py:1 main|nan|21000|9000|nan|nan|0-1,3|samples|21",
                  " a.py:8 pack|nan|12000|0|nan|nan|0-1,3|samples|12",
                  "  deflate (libz.so)|nan|12000|12000|nan|nan|0-1,3|samples|12",
                  "a.py:20 hog|nan|3000|3000|nan|nan|3|samples|3"));
  EXPECT_EQ(Rows(report, {"running", "waiting_for_gil", "blocked", "top_rank"})[0],
            "12000|3000|6000|3");
  EXPECT_EQ(PartsOfRow(report, 0, "lines"), "5=12000 6=9000");
  EXPECT_EQ(PartsOfRow(report, 0, "system_calls"), "futex=6000");
  EXPECT_EQ(PartsOfRow(report, 0, "gil_holders"), "uploader=3000");
  EXPECT_EQ(std::pair(report.events, report.samples), std::pair(uint64_t{0}, uint64_t{24}));
}

TEST(SampledCode, TimedCallsGiveTheTimesAndSamplesTheRest) {
  MadeJob job;
  job.AddRank(0);
  job.Add(LineKind::kPython, 0, 10'000, "a.py:1 main");
  job.Add(LineKind::kPython, 1000, 7000, "<built-in> sorted");
  job.Add(LineKind::kPython, 2000, 5000, "a.py:8 key");
  job.AddSamples(0, 6000, "a.py:1:5 main;a.py:8:9 key;libz.so deflate");
  job.AddSamples(6000, 4500, "a.py:1:6 main", Blocked("read"));
  job.AddSamples(0, 2000, "libgomp.so spin", {}, kHelperThread);
  const Report report = job.View({.view = "code"});
  EXPECT_THAT(
      Rows(report, {"name", "count", "total", "max", "source", "running"}),
      ElementsAre("a.py:1 main|1|10000|10000|timed|6000",
                  " <built-in> sorted|1|7000|7000|timed|nan", "  a.py:8 key|1|5000|5000|timed|6000",
                  "spin (libgomp.so)|nan|2000|nan|samples|2000"));
  EXPECT_EQ(PartsOfRow(report, 2, "lines"), "9=6000");
  EXPECT_EQ(PartsOfRow(report, 2, "native"), "deflate (libz.so)=6000");
}

TEST(SampledCode, IdleThreadsAreFoldedHoweverTheyWereRecorded) {
  for (const bool is_sampled : {false, true}) {
    for (const bool is_timed : {false, true}) {
      if (!is_sampled && !is_timed) continue;
      MadeJob job;
      job.AddRank(0);
      if (is_sampled) {
        job.AddSamples(0, 1'000'000, "a.py:1:2 main", Blocked("futex"));
        job.AddSamples(0, 1'000'000, "a.py:5:6 watchdog", Blocked("nanosleep"), kHelperThread);
      }
      if (is_timed) {
        job.Add(LineKind::kPython, 0, 1'000'000, "a.py:1 main");
        job.Add(LineKind::kPython, 0, 1'000'000, "a.py:5 watchdog", {}, kHelperThread);
        job.Add(LineKind::kPython, 10, 999'990, "<built-in> sleep", {}, kHelperThread);
      }
      const Report folded = job.View({.view = "code"});
      EXPECT_THAT(Rows(folded, {"name", "total"}), ElementsAre("a.py:1 main|1e+06"));
      EXPECT_THAT(folded.notes, ElementsAre(HasSubstr("1 thread that only idles")));
      const Report all = job.View({.view = "code"}, {.idle_threads = true});
      EXPECT_THAT(Rows(all, {"name", "total"}), Contains("a.py:5 watchdog|1e+06"));
      EXPECT_THAT(all.notes, IsEmpty());
    }
  }
}

TEST(SampledCode, ThreadThatWaitsWhereItsPeersDoNotIsShown) {
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank);
    job.AddSamples(0, 1'000'000, "a.py:1:2 main");
    job.AddSamples(0, 1'000'000,
                   absl::StrCat(kThreadMain, "a.py:5:", rank == 2 ? 9 : 6,
                                " upload;/lib/python3/threading.py:7:8 wait"),
                   Blocked("futex"), kHelperThread);
  }
  const Report report = job.View({.view = "code"});
  EXPECT_THAT(Rows(report, {"name", "ranks"}), Contains(" a.py:5 upload|2"));
  EXPECT_EQ(report.idle_threads, 3);
}

TEST(SampledCode, TotalIsTheSelectedTimeThatCallsOrSamplesCover) {
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    MadeJob job;
    job.AddRank(0);
    const int64_t from_ms = random() % 20;
    const int64_t to_ms = 80 + random() % 20;
    std::vector<int> is_covered(200);
    const auto cover = [&](int64_t start_ms, int64_t ms) {
      std::fill_n(is_covered.begin() + start_ms, ms, 1);
      return start_ms + ms;
    };
    for (int64_t at = 0; at < 100;) {
      const int64_t ms = 1 + random() % 9;
      job.AddSamples(at * 1000, ms * 1000,
                     "a.py:1:2 main;" + Wrappers(static_cast<int>(random() % 4)));
      at = cover(at, ms) + random() % 2;
      if (random() % 8 == 0) job.Flush();
    }
    for (int64_t at = 0; at < 100 && round % 2 == 0;) {
      const int64_t ms = 1 + random() % 5;
      job.Add(LineKind::kPython, at * 1000, ms * 1000, "a.py:1 main");
      at = cover(at, ms) + 3 + random() % 9;
    }
    const Table table = job.View({.view = "code"}, {.from = absl::Milliseconds(from_ms),
                                                    .to = absl::Milliseconds(to_ms)})
                            .tables[0];
    double self_ns = 0;
    for (const TableRow& row : table.rows) self_ns += row.cells[table.Find("self")];
    const double expected_ns =
        1e6 * std::accumulate(is_covered.begin() + from_ms, is_covered.begin() + to_ms, 0);
    EXPECT_EQ(table.rows[0].cells[table.Find("total")], expected_ns);
    EXPECT_EQ(self_ns, expected_ns);
  }
}

// Ranks that spend their time all over a framework. One of them also calls `planted`.
void AddDeepJob(MadeJob& job, uint32_t seed, int64_t planted_us) {
  for (int rank = 0; rank < 8; ++rank) {
    job.AddRank(rank);
    std::mt19937 random(seed);
    int64_t now_us = 0;
    for (int row = 0; row < 60; ++row, now_us += 10'000) {
      const int depth = 30 + static_cast<int>(random() % 40);
      job.AddSamples(now_us, 10'000,
                     "a.py:1:2 main;" + Wrappers(depth, static_cast<int>(random() % 6)));
    }
    if (rank != 5) continue;
    job.AddSamples(now_us, planted_us,
                   "a.py:1:2 main;" + Wrappers(50) + "a.py:8:9 planted;" + Wrappers(9) +
                       "libz.so compress;libz.so deflate;libz.so libz.so");
  }
}

TEST(SampledCode, TerminalShowsOneRanksFunctionUnderAnyWrappers) {
  for (uint32_t seed = 0; seed < 3; ++seed) {
    MadeJob job;
    AddDeepJob(job, seed, 60'000);
    const Report text = job.View({.view = "code"});
    EXPECT_LE(text.tables[0].rows.size(), 40);
    EXPECT_THAT(Rows(text, {"name", "ranks"}),
                testing::IsSupersetOf({HasSubstr("planted|5"), HasSubstr("deflate (libz.so)|5")}));
    EXPECT_EQ(job.View({.view = "code", .format = Format::kJson}).tables[0].rows.size(),
              text.tables[0].rows.size() + text.tables[0].omitted);
  }
}

TEST(SampledCode, BaselineShowsWhatChangedAndNoCounts) {
  MadeJob before;
  AddDeepJob(before, 1, 60'000);
  MadeJob now;
  AddDeepJob(now, 1, 10'000);
  const std::vector<std::string> rows =
      Rows(now.View({.view = "code"}, {}, &before), {"name", "baseline_count", "total_change"});
  EXPECT_THAT(rows, Contains(HasSubstr("a.py:8 planted|nan|-50000")));
  EXPECT_LE(rows.size(), 5);
}

// Four ranks meet in each step, to which rank 1 comes `late_us` late. `fill` gives a rank's samples
// for the time until it arrives.
template <typename Fill>
Report ReportOnLateRank(int steps, int64_t late_us, Fill fill) {
  MadeJob job;
  const int64_t step_us = 20'000 + late_us;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank);
    const int64_t work_us = rank == 1 ? 10'000 + late_us : 10'000;
    for (int step = 0; step < steps; ++step) {
      const int64_t start_us = step * step_us;
      job.AddStep(100 + step, start_us, step_us);
      job.Add(LineKind::kScopes, start_us + work_us, step_us - work_us, "all_reduce");
      fill(job, rank, start_us, work_us);
      job.AddSamples(start_us + work_us, step_us - work_us, "a.py:1:3 main;c10d.py:1:2 all_reduce",
                     Blocked("futex"));
    }
  }
  return job.View({});
}

TEST(SampledFindings, NameTheStragglersFunction) {
  const Report report = ReportOnLateRank(20, 30'000, [](MadeJob& job, int, int64_t at, int64_t us) {
    job.AddSamples(at, us, "a.py:1:2 main;a.py:5:6 preprocess;/lib/python3/queue.py:1:2 get");
  });
  EXPECT_THAT(Summaries(report),
              ElementsAre("Rank 1 on node holds up the others, in a.py:5 preprocess"));
  EXPECT_THAT(report.findings[0].evidence, Contains(HasSubstr("It spends about 800 ms")));
}

TEST(SampledFindings, NameWhatHoldsTheGil) {
  const Report report =
      ReportOnLateRank(20, 30'000, [](MadeJob& job, int rank, int64_t at, int64_t us) {
        job.AddSamples(at, us, "a.py:1:2 main", rank == 1 ? WaitsForGil(kHelperThread) : Sample());
        if (rank == 1) job.AddSamples(at, us, "a.py:8:9 summarise", {}, kHelperThread);
      });
  EXPECT_THAT(Summaries(report), ElementsAre(HasSubstr("as the GIL is held in a.py:8 summarise")));
}

TEST(SampledFindings, NameNoFunctionOnAFewSamples) {
  const Report report = ReportOnLateRank(14, 2000, [](MadeJob& job, int rank, int64_t at, int64_t) {
    if (rank == 1 && at < 80'000) job.AddSamples(at, 1900, "a.py:1:2 main;a.py:5:6 by_chance");
  });
  EXPECT_THAT(Summaries(report), ElementsAre("Rank 1 on node holds up the others"));
  EXPECT_THAT(report.findings[0].evidence, Not(Contains(HasSubstr("--python"))));
}

TEST(SampledFindings, HangBlamesOnlyARankThatIsPlainlyElsewhere) {
  const auto summaries = [](const std::string& odd_stack, const Sample& odd_state,
                            const char* thread) {
    MadeJob job;
    for (int rank = 0; rank < 4; ++rank) {
      job.AddRank(rank).set_world_size(4);
      job.AddSamples(0, 2'000'000,
                     rank == 3 ? odd_stack : "a.py:1:2 main;distributed_c10d.py:1:2 all_reduce",
                     rank == 3 ? odd_state : Blocked("futex"));
      job.AddSamples(0, 2'000'000, "", Blocked("poll"), kHelperThread, thread);
    }
    return Summaries(job.View({}));
  };
  EXPECT_THAT(
      summaries("a.py:1:3 main;a.py:5:6 log_metrics", Blocked("futex"), "cuda-EvtHandlr"),
      ElementsAre("Rank 3 on node is elsewhere while the others wait, in a.py:6 log_metrics"));
  EXPECT_THAT(summaries("a.py:1:3 main", {}, "gloo"), ElementsAre(HasSubstr("Rank 3")));
  // These two may be in `loss.item()`, behind the collective.
  EXPECT_THAT(summaries("a.py:1:3 main", {}, "cuda-EvtHandlr"), IsEmpty());
  EXPECT_THAT(summaries("a.py:1:3 main;libcudart.so cudaStreamSynchronize", {}, "gloo"), IsEmpty());
}

}  // namespace
}  // namespace planetrace::report
