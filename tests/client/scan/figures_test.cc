// Totals, self times and shares are right whatever shape the events have.
#include <random>

#include "proto/analysis/stable_names.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::UnorderedElementsAre;

TEST(Overlap, RangesOfTwoTasksKeepTheirOwnLengths) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kTorch, 0, 20'000, "serve");
  job.Add(kTorch, 1000, 9000, "first");
  job.Add(kTorch, 3000, 8000, "second");
  job.Add(kTorch, 4000, 500, "aten::mm");
  EXPECT_THAT(Rows(job.View({"scopes"}), {"name", "total", "self"}),
              ElementsAre("serve|20000|10000", " first|9000|9000", " second|8000|7500",
                          "  aten::mm|500|500"));
  EXPECT_THAT(Rows(job.View({"ops"}), {"name", "total", "self"}),
              UnorderedElementsAre("serve|20000|10000", "first|9000|9000", "second|8000|7500",
                                   "aten::mm|500|500"));
}

TEST(Overlap, ALaunchThatEndsJustAfterItsOperatorIsStillInside) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kTorch, 0, 30, "aten::mm");
  job.Add(kCudaApi, 20, 12, "cudaLaunchKernel");
  EXPECT_THAT(Rows(job.View({"scopes"}), {"name", "total", "self"}),
              ElementsAre("aten::mm|30|20", " cudaLaunchKernel|12|12"));
}

TEST(Overlap, AnyEventsGiveExactTotalsAndNoNegativeSelfTime) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    const int64_t scale_us = seed % 2 == 0 ? 100 : 10'000;
    MadeJob job;
    job.AddRank(0);
    std::map<std::string, double> lengths_ns;
    for (int i = 0; i < 40; ++i) {
      const int64_t start_us = static_cast<int64_t>(random()) % scale_us;
      const int64_t us = static_cast<int64_t>(random()) % scale_us / (1 + i % 5);
      // On an imported line only names like these are operators, so some have other scopes between.
      const std::string name = absl::StrCat(i % 2 == 0 ? "aten::op" : "scope", i);
      job.Add(seed % 3 == 0 ? kImported : kTorch, start_us, us, name);
      job.Add(kPython, start_us, us, absl::StrCat("f.py:", i, " f"));
      lengths_ns[name] = 1000.0 * static_cast<double>(us);
    }
    for (const char* view : {"scopes", "ops", "code"}) {
      const Table table = job.View({.view = view, .top = 0}).tables[0];
      ASSERT_FALSE(table.rows.empty());
      for (const TableRow& row : table.rows) {
        const double total_ns = row.cells[table.Find("total")];
        EXPECT_GE(row.cells[table.Find("self")], 0) << view << seed;
        EXPECT_LE(row.cells[table.Find("self")], total_ns) << view << seed;
        const auto length = lengths_ns.find(table.NameOf(row));
        const double call_ns = row.cells[table.Find("mean")];
        EXPECT_EQ(total_ns, length == lengths_ns.end() ? call_ns : length->second) << view << seed;
      }
    }
  }
}

TEST(Overlap, ACallWhoseReturnIsMissingEndsWithItsCaller) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kPython, 0, 500, "t.py:1 main");
  for (int64_t us = 0; us < 500; us += 100) {
    job.Add(kPython, us + 5, 80, "t.py:4 step");
    job.Add(kPython, us + 25, 475 - us, absl::StrCat("<built-in method op of X at 0x7f", us, ">"));
  }
  EXPECT_THAT(Rows(job.View({"code"}), {"name", "count", "total", "self"}),
              ElementsAre("t.py:1 main|1|500|100", " t.py:4 step|5|400|100",
                          "  <built-in method op of X>|5|300|300"));
}

std::vector<std::string> EvidenceOnShortKernels(const char* call, bool shares_launch,
                                                const std::vector<NamedStat>& more = {}) {
  MadeJob job;
  job.AddRank(0);
  for (int i = 0; i < 50; ++i) {
    std::vector<NamedStat> stats = more;
    stats.push_back(Int(stat::kCorrelationId, shares_launch ? 1 : 1 + i));
    if (call != nullptr) job.Add(kCudaApi, 20 * i, 1, call, {stats.back()});
    job.Add(kStream, 20 * i + 5, 3, "small", stats);
  }
  return job.View({"summary"}).findings.at(0).evidence;
}

TEST(Graphs, AreAdvisedOnlyForKernelsThatComeFromNone) {
  const auto advises = Contains(HasSubstr("CUDA graphs"));
  EXPECT_THAT(EvidenceOnShortKernels("cudaLaunchKernel", false), advises);
  EXPECT_THAT(EvidenceOnShortKernels("cuLaunchKernel", false, {Int(stat::kGraphId, 0)}), advises);
  EXPECT_THAT(EvidenceOnShortKernels("hipGraphLaunch", false), Not(advises));
  EXPECT_THAT(EvidenceOnShortKernels(nullptr, true), Not(advises));
  EXPECT_THAT(EvidenceOnShortKernels(nullptr, false, {Int(stat::kGraphId, 7)}), Not(advises));
}

TEST(UntimedKernels, AreCountedButMakeNoIdleTime) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kStream, 0, 0, "gemm");
  job.Add(kStream, 9000, 1000, "gemm");
  const Report report = job.View({"summary"});
  EXPECT_THAT(report.findings, IsEmpty());
  EXPECT_THAT(Rows(job.View({"kernels"}), {"count", "total"}), ElementsAre("2|1000"));
}

TEST(StableNames, SurviveARerun) {
  const std::string hash_a(51, 'a');
  const std::string hash_b(51, '7');
  const std::vector<std::pair<std::string, std::string>> pairs = {
      {"/tmp/ipykernel_5/123.py:1 f", "/var/folders/x/T/ipykernel_77/4567.py:3 f"},
      {"<ipython-input-3-9f2ab01c77de>:1 f", "<ipython-input-12-00c1d2e3f4a5>:2 f"},
      {"/tmp/tmpk3_9xq0a.py:1 f", "/tmp/tmpzz81mmd4.py:1 f"},
      {"<eval_with_key>.4:4 forward", "<eval_with_key>.61:4 forward"},
      {"/tmp/__autograph_generated_filea1b2c3d4.py:6 f",
       "/tmp/__autograph_generated_filezz.py:6 f"},
      {"/tmp/torchinductor/aa/c" + hash_a + ".py:80 call", "/c/77/c" + hash_b + ".py:95 call"},
      {"<function f at 0x7f00aa>", "<function f at 0x55d1e0>"},
  };
  for (const auto& [old_name, new_name] : pairs) {
    MadeJob before;
    MadeJob after;
    before.AddRank(0);
    after.AddRank(0);
    before.Add(kPython, 0, 10, old_name);
    after.Add(kPython, 0, 30, new_name);
    EXPECT_THAT(Rows(after.View({"code"}, {}, &before), {"total", "baseline_total"}),
                ElementsAre("30|10"))
        << old_name;
  }
  EXPECT_EQ(analysis::StableName("triton_poi_fused_add_3"),
            analysis::StableName("triton_poi_fused_add_11"));
  EXPECT_NE(analysis::StableName("layer_3"), analysis::StableName("layer_11"));
}

TEST(StableNames, CellsPairByWhatTheyCall) {
  const auto add_cell = [](MadeJob& job, int64_t start_us, const std::string& file,
                           const char* function, int64_t us) {
    job.Add(kPython, start_us, us + 1, file + ":1 <module>");
    job.Add(kPython, start_us, us, absl::StrCat(file, ":2 ", function));
  };
  MadeJob before;
  MadeJob after;
  before.AddRank(0);
  after.AddRank(0);
  add_cell(before, 0, "/tmp/ipykernel_1/11.py", "load", 10);
  add_cell(before, 100, "/tmp/ipykernel_1/12.py", "fit", 20);
  add_cell(after, 0, "/tmp/ipykernel_2/21.py", "fit", 70);
  add_cell(after, 100, "/tmp/ipykernel_2/22.py", "plot", 5);
  add_cell(after, 200, "/tmp/ipykernel_2/23.py", "load", 30);
  EXPECT_THAT(Rows(after.View({"code"}, {}, &before), {"total", "baseline_total"}),
              ElementsAre("71|21", " 70|20", "31|11", " 30|10", "6|0", " 5|0"));
}

TEST(StableNames, RanksShareARowForAFileThatEachWritesToATemporaryFolder) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    job.Add(kPython, 0, 10, absl::StrCat("/tmp/tmpabcdefg", rank, "/model.py:3 forward"));
  }
  EXPECT_THAT(Rows(job.View({"code"}), {"name", "count"}),
              ElementsAre("/tmp/tmpabcdefg0/model.py:3 forward|2"));
}

}  // namespace
}  // namespace planetrace::report
