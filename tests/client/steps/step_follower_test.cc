// A look at hosts that send summaries ends by what their daemons count.

#include "client/steps/step_follower.h"

#include <gmock/gmock.h>

namespace planetrace {
namespace {

class CountedLookTest : public testing::Test {
 protected:
  CountedLookTest() {
    v1::Host& host = *manifest_.add_hosts();
    host.mutable_stream()->mutable_summary()->set_max_kept(1);
    for (int rank = 0; rank < 2; ++rank) {
      v1::Process& process = *host.add_processes();
      process.set_id(rank + 1);
      process.set_rank(rank);
      process.set_job("job");
      status_.stepping.insert(process.id());
    }
  }

  // The second at which it has seen enough, if each rank ends so many steps by each second.
  int SecondsUntilEnough(const std::function<uint32_t(int rank, int second)>& ended_steps,
                         bool writes_events = false) {
    for (int second = 0; second < 100; ++second) {
      for (int rank = 0; rank < 2; ++rank) {
        status_.ended_steps[rank + 1] = ended_steps(rank, second);
        if (writes_events) manifest_.mutable_hosts(0)->mutable_processes(rank)->set_events(second);
      }
      if (follower_.HasSeenEnough(manifest_, {&status_, 1}, second * 1'000'000'000LL))
        return second;
    }
    return -1;
  }

  v1::Manifest manifest_;
  HostStepStatus status_;
  StepFollower follower_{"", 5, /*has_time_limit=*/true};
};

TEST_F(CountedLookTest, WaitsForWholeStepsOfTheSlowestRank) {
  EXPECT_EQ(SecondsUntilEnough([](int rank, int second) { return (second + 1) / (rank + 1); }), 9);
  EXPECT_EQ(follower_.steps_so_far(), 5);
}

TEST_F(CountedLookTest, GivesUpOnAJobThatStandsStill) {
  EXPECT_EQ(SecondsUntilEnough([](int, int second) { return std::min(second, 3); }), 13);
}

TEST_F(CountedLookTest, WaitsForThreeOfAJobsLongSteps) {
  EXPECT_EQ(SecondsUntilEnough([](int, int second) { return std::min(second / 8, 2); }), 16 + 24);
}

TEST_F(CountedLookTest, WaitsThroughLongStepsWhileEventsCome) {
  EXPECT_EQ(SecondsUntilEnough([](int, int second) { return second / 15; }, true), 75);
}

}  // namespace
}  // namespace planetrace
