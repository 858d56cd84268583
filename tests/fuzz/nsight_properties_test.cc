// What must hold for any Nsight Systems export: each row is an event, or is owned up to.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "tests/fuzz/import_targets.h"

namespace planetrace {
namespace {

struct MadeExport {
  std::string sql = std::string(kNsightTablesSql);
  std::vector<ImportOutcome::Event> events;  // Sorted.
  uint64_t untimed = 0;
};

// Rows come in no order of time, from three processes, and every tenth ends before it starts.
MadeExport RandomExport(std::mt19937& random, int rows) {
  MadeExport made;
  for (int i = 0; i < rows; ++i) {
    const auto start = static_cast<int64_t>(1000 + random() % 1'000'000);
    const int64_t length = i % 10 == 9 ? -1 : static_cast<int64_t>(random() % 5000);
    const std::string name = absl::StrCat("name", i);
    const uint64_t process = (uint64_t{1} << 48) + ((1 + random() % 3) << 24);
    const std::string times = absl::StrCat(" VALUES (", start, ",", start + length, ",");
    absl::StrAppend(&made.sql, "INSERT INTO StringIds VALUES (", i, ",'", name, "');INSERT INTO ");
    if (const uint64_t table = random() % 3; table == 0) {
      absl::StrAppend(&made.sql, "CUPTI_ACTIVITY_KIND_KERNEL", times, process, ",", random() % 2,
                      ",7,", random() % 20, ",", i, ");");
    } else if (table == 1) {
      absl::StrAppend(&made.sql, "CUPTI_ACTIVITY_KIND_RUNTIME", times, process + random() % 2, ",",
                      random() % 20, ",", i, ");");
    } else {
      absl::StrAppend(&made.sql, "NVTX_EVENTS", times, process + random() % 2, ",",
                      59 + random() % 2, ",NULL,", i, ",NULL);");
    }
    made.untimed += length < 0 ? 1 : 0;
    if (length >= 0) made.events.push_back({name, length * 1000});
  }
  std::sort(made.events.begin(), made.events.end());
  return made;
}

TEST(NsightProperties, EachRowIsAnEventOrCountsAsDropped) {
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    const MadeExport made = RandomExport(random, 1 + round * 3);
    const absl::StatusOr<ImportOutcome> outcome = ImportBytes(DatabaseFromSql(made.sql));
    ASSERT_TRUE(outcome.ok()) << outcome.status();
    ASSERT_EQ(outcome->events, made.events);
    ASSERT_EQ(outcome->dropped, made.untimed);
    ASSERT_EQ(outcome->is_complete, made.untimed == 0);
  }
}

TEST(NsightProperties, CutAtAnyByteIsCalledSo) {
  std::mt19937 random(2);
  const std::string database = DatabaseFromSql(RandomExport(random, 50).sql);
  for (size_t size = 16; size < database.size(); size += 1 + size / 16) {
    const absl::Status status = ImportBytes(database.substr(0, size)).status();
    ASSERT_NE(status.message().find("cut short"), std::string::npos) << size << status;
  }
}

TEST(NsightProperties, ALostPageIsNeverCalledComplete) {
  constexpr size_t kPageBytes = 512;
  std::mt19937 random(3);
  const MadeExport made = RandomExport(random, 200);
  const std::string database = DatabaseFromSql(made.sql);
  int readable = 0;
  for (size_t at = kPageBytes; at < database.size(); at += kPageBytes) {
    const absl::StatusOr<ImportOutcome> outcome =
        ImportBytes(std::string(database).replace(at, kPageBytes, kPageBytes, '\0'));
    const std::string said =
        outcome.ok() ? outcome->manifest.DebugString() : std::string(outcome.status().message());
    ASSERT_NE(said.find("damaged"), std::string::npos) << at << said;
    if (!outcome.ok()) continue;
    ++readable;
    ASSERT_TRUE(std::includes(made.events.begin(), made.events.end(), outcome->events.begin(),
                              outcome->events.end()));
  }
  EXPECT_GT(readable, 10);
}

TEST(NsightProperties, DamageAnywhereLeavesTheAccountRight) {
  std::mt19937 random(4);
  const std::string database = DatabaseFromSql(RandomExport(random, 40).sql);
  int readable = 0;
  for (int round = 0; round < 200; ++round) {
    std::string damaged = database;
    for (int i = 0; i < 4; ++i) damaged[random() % damaged.size()] = static_cast<char>(random());
    readable += ImportBytes(damaged).ok() ? 1 : 0;  // It aborts if the account is wrong.
  }
  EXPECT_GT(readable, 50);
}

}  // namespace
}  // namespace planetrace
