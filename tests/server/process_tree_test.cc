#include "server/agents/process_tree.h"

#include <gtest/gtest.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "server/recording/buffer_budget.h"

namespace planetrace {
namespace {

struct Relative {
  std::vector<std::string> lineage;
  RankClaim claim;
  std::string expected;  // Its role and rank.
};

RankClaim Launched(const char* variable, int rank, int world_size) {
  return {.rank = rank,
          .world_size = world_size,
          .launch = absl::StrCat(variable, ",", rank, ",-1,", world_size)};
}

// A scheduler's task starts ranks through a shell, and each rank has workers of any depth.
std::vector<Relative> RandomFamily(std::mt19937& random) {
  const RankClaim task = Launched("SLURM_PROCID", 0, 1);
  std::vector<Relative> family = {{{"task", "init"}, task, "launcher -1"},
                                  {{"tracker", "task", "init"}, task, "other -1"}};
  const bool has_framework = random() % 2 == 0;
  const int ranks = 1 + static_cast<int>(random() % 50);
  for (int rank = 0; rank < ranks; ++rank) {
    const RankClaim inherited = has_framework ? task : Launched("RANK", rank, ranks);
    RankClaim own = inherited;
    own.rank = rank;
    own.world_size = ranks;
    own.rank_is_own = has_framework;
    std::vector<std::string> lineage = {absl::StrCat(rank), "shell", "task", "init"};
    family.push_back({lineage, own, absl::StrCat("rank ", rank)});
    for (size_t depth = random() % 3; depth > 0; --depth) {
      lineage.insert(lineage.begin(), absl::StrCat(rank, "-", depth));
      family.push_back({lineage, inherited, absl::StrCat("worker ", rank)});
    }
  }
  return family;
}

TEST(ProcessTree, RolesDoNotDependOnWhoConnectsFirst) {
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<Relative> family = RandomFamily(random);
    std::shuffle(family.begin(), family.end(), random);
    ProcessTree tree;
    std::vector<std::shared_ptr<ProcessTree::Node>> nodes;
    for (const Relative& relative : family) {
      tree.SetClaim(*nodes.emplace_back(tree.Place(1000, relative.lineage)), relative.claim,
                    {relative.claim.launch}, "");
    }
    for (size_t i = 0; i < family.size(); ++i) {
      v1::Process process;
      tree.Describe(*nodes[i], process);
      ASSERT_EQ(absl::StrCat(process.role(), " ", process.rank()), family[i].expected) << round;
    }
  }
}

TEST(ProcessTree, AnotherUserCannotChangeARoleAndNoLineageMakesACircle) {
  ProcessTree tree;
  const auto parent = tree.Place(1000, {"a"});
  tree.SetClaim(*parent, Launched("RANK", 0, 2), {}, "");
  const auto stranger = tree.Place(1001, {"b", "a", "b", "a"});
  tree.SetClaim(*stranger, Launched("PMI_RANK", 0, 8), {}, "");
  for (const auto& node : {parent, stranger}) {
    v1::Process process;
    tree.Describe(*node, process);
    EXPECT_EQ(process.role(), kRankRole);
  }
}

TEST(BufferBudget, SizesThatOneUserAsksForLeaveRoomForOthers) {
  BufferBudget budget(256 << 20);
  for (int i = 0; i < 7; ++i) EXPECT_EQ(budget.Take(32 << 20), 32 << 20);
  EXPECT_EQ(budget.Take(32 << 20), 16 << 20);
  for (int i = 0; i < 64; ++i)
    EXPECT_EQ(budget.TakeShare(budget.LateShare()), abi::kMinBufferBytes);
}

TEST(BufferBudget, TheDefaultHoldsHundredsOfLatecomersAfterAnyNumberOfRanks) {
  constexpr uint64_t kBudget = 256 << 20;
  for (uint64_t ranks = 0; ranks <= 64; ++ranks) {
    BufferBudget budget(kBudget);
    uint64_t given = 0;
    const uint64_t share = budget.FirstShare(ranks);
    for (uint64_t i = 0; i < ranks; ++i) given += budget.TakeShare(share);
    uint64_t late = 0;
    for (uint32_t bytes = 0; (bytes = budget.TakeShare(budget.LateShare())) != 0; ++late) {
      given += bytes;
    }
    EXPECT_GE(late, 256);
    EXPECT_EQ(given, kBudget);
  }
}

}  // namespace
}  // namespace planetrace
