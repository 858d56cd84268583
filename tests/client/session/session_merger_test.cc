#include "client/session/session_merger.h"

#include <gmock/gmock.h>

#include "tests/support/session_builder.h"

namespace planetrace {
namespace {

Session MergeOf(const std::vector<SessionBuilder*>& inputs) {
  SessionMerger merger;
  for (SessionBuilder* input : inputs) EXPECT_TRUE(merger.Add(input->Open()).ok());
  return std::move(merger).Finish();
}

TEST(SessionMerger, AddsAHostOnceAndKeepsNamesApart) {
  SessionBuilder first;
  SessionBuilder second;
  first.AddHost("node").mutable_clock()->set_wall_error_bound_ns(50);
  second.AddHost("node").mutable_clock()->set_offset_ns(9);
  EXPECT_EQ(MergeOf({&first, &first}).host(0).clock().error_bound_ns(), 0);
  const Session all = MergeOf({&first, &first, &second, &second});
  ASSERT_EQ(all.host_count(), 2);
  EXPECT_EQ(all.host(0).clock().error_bound_ns(), 50);
  EXPECT_EQ(all.host(1).name(), "node-2");
  EXPECT_EQ(all.host(1).clock().offset_ns(), 9);
}

TEST(SessionMerger, NamesTheRanksThatNoInputHas) {
  SessionBuilder parts[3];
  for (int rank = 0; rank < 3; ++rank) {
    parts[rank].AddHost(absl::StrCat("node", rank));
    parts[rank].AddProcess(1, rank).set_world_size(3);
    AddMissingRankWarnings(parts[rank].manifest());
    parts[rank].manifest().add_warnings("in all");
  }
  EXPECT_THAT(MergeOf({&parts[0], &parts[2]}).Shortfalls(),
              testing::ElementsAre("in all", testing::StartsWith("nobody captured rank 1 of 3")));
  EXPECT_THAT(MergeOf({&parts[0], &parts[2], &parts[1]}).Shortfalls(),
              testing::ElementsAre("in all"));
}

}  // namespace
}  // namespace planetrace
