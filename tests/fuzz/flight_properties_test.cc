// What must hold for any pickle, and for the flight recorder's dumps of any job.
#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/import/flight/pickle_reader.h"
#include "tests/fuzz/import_targets.h"

namespace planetrace {
namespace {

using std::string_literals::operator""s;
using testing::HasSubstr;

constexpr char kPickleStart[] = "\x80\x02";

std::string LittleEndian(uint64_t number, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i) text += static_cast<char>(number >> (8 * i));
  return text;
}

std::string PickledText(const std::string& text) {
  return "X" + LittleEndian(text.size(), 4) + text;
}

std::string Repeated(const std::string& text, int count) {
  return absl::StrJoin(std::vector<std::string>(count, text), "");
}

struct TwoSpellings {
  std::string pickle;
  std::string json;
};

// Each kind of value is pickled in one of the several ways that there are.
TwoSpellings RandomValue(std::mt19937_64& random, int depth) {
  const uint64_t kind = random() % (depth > 0 ? 6 : 4);
  if (kind == 0) return {"N", "null"};
  if (kind == 1) {
    const int bytes = 1 + static_cast<int>(random() % 8);
    const int64_t number = static_cast<int64_t>(random()) >> (64 - 8 * bytes);
    const std::string opcode = bytes == 4 ? "J" : "\x8a" + LittleEndian(bytes, 1);
    return {opcode + LittleEndian(number, bytes), absl::StrCat(number)};
  }
  if (kind == 2) {
    const double real = static_cast<double>(random() % 1000) + 0.25;
    return {"G" + LittleEndian(__builtin_bswap64(std::bit_cast<uint64_t>(real)), 8),
            absl::StrCat(real)};
  }
  if (kind == 3) {
    const std::string text(random() % 300, 'x');
    return {PickledText(text), absl::StrCat("\"", text, "\"")};
  }
  const bool is_list = kind == 4;
  const bool is_one_by_one = random() % 2 == 0;
  std::string pickle = absl::StrCat(is_list ? "]" : "}", is_one_by_one ? "" : "(");
  std::vector<std::string> items;
  for (uint64_t i = random() % 4; i > 0; --i) {
    const TwoSpellings item = RandomValue(random, depth - 1);
    // It goes through the memo, from which it must come back the same.
    const std::string place = LittleEndian(random(), 4);
    absl::StrAppend(&pickle, is_list ? "" : PickledText(absl::StrCat(i)), item.pickle, "r", place,
                    "0j", place);
    if (is_one_by_one) pickle += is_list ? "a" : "s";
    items.push_back(is_list ? item.json : absl::StrCat("\"", i, "\":", item.json));
  }
  if (!is_one_by_one) pickle += is_list ? "e" : "u";
  return {pickle,
          absl::StrCat(is_list ? "[" : "{", absl::StrJoin(items, ","), is_list ? "]" : "}")};
}

std::string JsonOfTree(const DataTree& tree, DataTree::Id id) {
  std::vector<std::string> items;
  switch (tree.KindOf(id)) {
    case DataTree::Kind::kNone:
      return "null";
    case DataTree::Kind::kInteger:
      return absl::StrCat(*tree.Integer(id));
    case DataTree::Kind::kReal:
      return absl::StrCat(*tree.Real(id));
    case DataTree::Kind::kText:
      return absl::StrCat("\"", tree.Text(id), "\"");
    case DataTree::Kind::kList:
      for (const DataTree::Id item : tree.List(id)) items.push_back(JsonOfTree(tree, item));
      return absl::StrCat("[", absl::StrJoin(items, ","), "]");
    case DataTree::Kind::kDictionary:
      break;
  }
  const std::span<const DataTree::Id> both = tree.KeysAndValues(id);
  for (size_t i = 0; i < both.size(); i += 2) {
    items.push_back(absl::StrCat(JsonOfTree(tree, both[i]), ":", JsonOfTree(tree, both[i + 1])));
  }
  return absl::StrCat("{", absl::StrJoin(items, ","), "}");
}

TEST(PickleProperties, AValueReadsAsItsJsonDoesAndAnyCutIsNoticed) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 300; ++round) {
    const TwoSpellings value = RandomValue(random, 4);
    const std::string pickle = kPickleStart + value.pickle + ".";
    for (const absl::StatusOr<DataTree>& tree : {ReadPickle(pickle), ReadJsonTree(value.json)}) {
      ASSERT_TRUE(tree.ok()) << tree.status();
      ASSERT_EQ(JsonOfTree(*tree, tree->root), value.json);
    }
    const absl::Status cut = ReadPickle(pickle.substr(0, random() % pickle.size())).status();
    ASSERT_THAT(std::string(cut.message()), HasSubstr("cut short"));
  }
}

TEST(PickleProperties, NoInstructionThatImportsOrCallsIsAccepted) {
  for (const char opcode : "cRbioPQ\x81\x82\x83\x84\x92\x93"s) {
    const std::string pickle = kPickleStart + "NNN"s + opcode + "os\nsystem\n.";
    const std::string message(ReadPickle(pickle).status().message());
    EXPECT_THAT(message, HasSubstr("would run code"));
    EXPECT_THAT(message, HasSubstr("at byte 5"));
  }
}

TEST(PickleProperties, DeepNestingAndFarMemosCostNoStackOrMemory) {
  EXPECT_TRUE(ReadPickle(kPickleStart + "N"s + std::string(300'000, '\x85') + ".").ok());
  EXPECT_TRUE(ReadPickle(kPickleStart + "Nr\xff\xff\xff\xff."s).ok());
  EXPECT_THAT(
      std::string(ReadPickle(kPickleStart + "\x8d"s + std::string(8, '\xff')).status().message()),
      HasSubstr("cut short"));
  EXPECT_THAT(std::string(ReadJsonTree(std::string(300'000, '[')).status().message()),
              HasSubstr("nested past the limit"));
}

TEST(PickleProperties, ReferencesCannotMultiplyTheWork) {
  // 3,000 entries of 3,000 tensors of 3,000 dimensions, in 24 KB.
  const auto list_of = [](const std::string& item, char place) {
    return "](" + item + "q" + place + Repeated("h"s + place, 2999) + "e";
  };
  const std::string entry = "}(" + PickledText("profiling_name") + PickledText("all_reduce") +
                            PickledText("time_created_ns") + "K\x01" + PickledText("input_sizes") +
                            list_of(list_of("K\x01", 1), 2) + PickledText("input_dtypes") +
                            list_of(PickledText("Float"), 3) + "u";
  const std::string pickle =
      kPickleStart + "}"s + PickledText("entries") + list_of(entry, 4) + "s.";
  EXPECT_THAT(std::string(ImportBytes(pickle).status().message()), HasSubstr("far more data"));
}

// A rank that has entered `entered` all-reduces and finished `finished`. It keeps the last `ring`.
std::string DumpJson(int ranks, int entered, int finished, int ring, bool only_open) {
  std::vector<int> members(ranks);
  std::iota(members.begin(), members.end(), 0);
  std::vector<std::string> entries;
  for (int n = std::max(only_open ? finished : 0, entered - ring) + 1; n <= entered; ++n) {
    entries.push_back(absl::StrCat(
        R"({"profiling_name": "nccl:all_reduce", "pg_id": 0, "process_group": ["0", "default_pg"],)",
        R"("record_id": )", n - 1, R"(, "collective_seq_id": )", n, R"(, "time_created_ns": )",
        1'700'000'000'000'000'000 + n * int64_t{1'000'000},
        n <= finished ? R"(, "state": "completed", "retired": true})" : "}"));
  }
  return absl::StrCat(R"({"pg_config": {"0": {"ranks": "[)", absl::StrJoin(members, ", "),
                      R"(]"}}, "pg_status": {"0": {"last_enqueued_collective": )", entered,
                      R"(, "last_completed_collective": )", finished, R"(}}, "entries": [)",
                      absl::StrJoin(entries, ","), "]}");
}

size_t CountWaits(const ImportOutcome& outcome) {
  return std::count_if(outcome.events.begin(), outcome.events.end(),
                       [](const ImportOutcome::Event& event) { return event.duration_ps > 0; });
}

TEST(FlightProperties, OnlyTheOpenEntriesOfAJobThatStandsStillHaveALength) {
  std::mt19937_64 random(2);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 40; ++round) {
    const int ranks = 2 + below(4);
    const int finished = 1 + below(50);
    const int ring = 5 + below(60);
    const bool only_open = below(2) == 0;
    std::vector<std::string> dumps;
    size_t open = 0;
    size_t entries = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const int ahead = rank == 0 ? 1 + below(3) : below(4);
      dumps.push_back(DumpJson(ranks, finished + ahead, finished, ring, only_open));
      open += ahead;
      entries += only_open ? ahead : std::min(finished + ahead, ring);
    }
    SCOPED_TRACE(absl::StrJoin(dumps, "\n"));
    const absl::StatusOr<ImportOutcome> hung = ImportFiles(dumps);
    ASSERT_TRUE(hung.ok() && hung->is_complete);
    ASSERT_EQ(hung->events.size(), entries + ranks);  // With each rank's progress.
    ASSERT_EQ(CountWaits(*hung), open);

    // The same job goes on, and one rank is asked later than the rest.
    const int later = finished + 20 + below(100);
    dumps[below(ranks)] = DumpJson(ranks, later + 1, later, ring, only_open);
    const absl::StatusOr<ImportOutcome> running = ImportFiles(dumps);
    ASSERT_TRUE(running.ok() && running->is_complete);
    ASSERT_EQ(CountWaits(*running), 0);
  }
}

TEST(FlightProperties, DamageToOneDumpNeverCostsAnother) {
  std::mt19937_64 random(3);
  const std::string sound = DumpJson(2, 4, 3, 10, false);
  for (int round = 0; round < 100; ++round) {
    std::string damaged = sound;
    damaged[random() % damaged.size()] = "0179-\",:[]{} e"[random() % 14];
    if (round % 4 == 0) damaged.resize(random() % damaged.size());
    SCOPED_TRACE(damaged);
    const absl::StatusOr<ImportOutcome> outcome = ImportFiles({sound, damaged});
    ASSERT_TRUE(outcome.ok());
    ASSERT_EQ(outcome->manifest.hosts(0).processes(0).events(), 5);
    ASSERT_TRUE(outcome->manifest.hosts_size() == 2 || !outcome->is_complete);
  }
}

}  // namespace
}  // namespace planetrace
