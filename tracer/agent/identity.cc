#include "tracer/agent/identity.h"

#include <unistd.h>

#include <cstdio>

#include "tracer/agent/system.h"
#include "tracer/launchers/launchers.h"

namespace planetrace::agent {
namespace {

using launchers::JobText;
using launchers::Launch;
using launchers::LaunchesText;

launchers::Variables OwnVariables() { return launchers::Variables(environ); }

struct OwnRank {
  bool operator==(const OwnRank&) const = default;

  int rank = -1;
  int world_size = 0;
  int local_rank = -1;
};

struct Identity {
  bool operator==(const Identity&) const = default;

  Launch launch;
  LaunchesText first_launches = "";
  LaunchesText launches = "";
  bool was_read = false;
  bool has_own_launch = false;  // False while `launch` may still be that of the parent.
  bool hands_out_ranks = false;
  bool disowns_launch = false;
  OwnRank framework;
  OwnRank nccl;
  JobText rendezvous = "";
  JobText job = "";
};

constinit Identity identity;
Watched<uint32_t> identity_is_locked;
std::atomic<uint32_t> identity_version;
std::atomic<bool> rank_has_changed;
Watched<uint32_t> sent_identity_version;

// The wait has a limit, since the child of a bare clone may inherit the lock from a thread that it
// does not have.
template <typename Use>
void WithIdentity(Use use) {
  constexpr int64_t kPatienceMs = 500;
  for (const int64_t deadline_ms = NowMs() + kPatienceMs; !identity_is_locked.Replace(0, 1);) {
    if (!identity_is_locked.WaitUntil([](uint32_t held) { return held == 0; }, deadline_ms)) return;
  }
  const Identity before = identity;
  use();
  if (identity != before) ++identity_version;
  identity_is_locked.Set(0);
}

}  // namespace

void ReadIdentityFromEnvironment() {
  const KeepErrno keep_errno;
  WithIdentity([] {
    const Launch launch = identity.disowns_launch ? Launch() : ReadLaunch(OwnVariables());
    if (launch.variable == identity.launch.variable && launch.rank != identity.launch.rank &&
        identity.has_own_launch) {
      identity.hands_out_ranks = true;
    }
    // The first change may only replace what the process has inherited.
    if (launch.rank != identity.launch.rank && identity.was_read) {
      identity.has_own_launch = true;
      rank_has_changed = true;
    }
    DescribeAllLaunches(OwnVariables(), identity.launches);
    if (!identity.was_read) DescribeAllLaunches(OwnVariables(), identity.first_launches);
    identity.was_read = true;
    identity.launch = launch;
    // Once the framework has its rank, the job is what it is.
    if (identity.framework.rank < 0)
      NameJob(OwnVariables(), launch, identity.rendezvous, identity.job);
  });
}

void DisownLaunch() {
  WithIdentity([] { identity.disowns_launch = true; });
  ReadIdentityFromEnvironment();
}

void SetRendezvous(std::string_view rendezvous) {
  WithIdentity([rendezvous] {
    snprintf(identity.rendezvous, sizeof identity.rendezvous, "%.*s",
             static_cast<int>(rendezvous.size()), rendezvous.data());
  });
}

void SetFrameworkRank(int rank, int world_size) {
  const KeepErrno keep_errno;
  WithIdentity([rank, world_size] {
    if (rank != identity.framework.rank) rank_has_changed = true;
    const int local_rank = ReadLoneLocalRank(OwnVariables());
    identity.framework = {rank, world_size, local_rank <= rank ? local_rank : -1};
    NameJob(OwnVariables(), identity.launch, identity.rendezvous, identity.job);
  });
}

void SuggestRank(int rank, int world_size) {
  WithIdentity([rank, world_size] {
    if (world_size > identity.nccl.world_size) identity.nccl = {rank, world_size};
  });
}

bool TakeRankChange() { return rank_has_changed.exchange(false); }

uint32_t IdentityVersion() { return identity_version; }

void AddIdentity(abi::Message& message) {
  namespace field = abi::field;
  message.Add(field::kPid, getpid());
  message.Add(field::kRelease, PLANETRACE_VERSION);
  WithIdentity([&message] {
    const Launch& launch = identity.launch;
    // One process may hold many of NCCL's ranks, so a launcher knows better, unless it has started
    // a single task, such as a batch script, and the ranks came from that.
    const bool nccl_counts =
        launch.rank < 0 || (launch.world_size == 1 && identity.nccl.world_size > 1);
    OwnRank own = identity.framework;
    if (own.rank < 0 && nccl_counts) own = identity.nccl;
    const OwnRank best = own.rank >= 0 ? own : OwnRank{launch.rank, launch.world_size};
    const bool launcher_agrees = best.rank == launch.rank &&
                                 (launch.world_size == 0 || launch.world_size == best.world_size);
    message.Add(field::kRank, best.rank);
    message.Add(field::kWorldSize, best.world_size);
    message.Add(field::kLocalRank, launcher_agrees ? launch.local_rank : best.local_rank);
    message.Add(field::kRankIsOwn, own.rank >= 0);
    LaunchesText one = "";
    AppendLaunch(launch, one);
    message.Add(field::kLaunch, one);
    char all[2 * sizeof(LaunchesText)];
    snprintf(all, sizeof all, "%s %s", identity.first_launches, identity.launches);
    message.Add(field::kAllLaunches, all);
    message.Add(field::kHandsOutRanks, identity.hands_out_ranks);
    message.Add(field::kJob, identity.job);
  });
}

void MarkIdentitySent(uint32_t version) { sent_identity_version.Set(version); }

bool IdentityWasSent() { return sent_identity_version.Get() == identity_version; }

void AwaitIdentitySent() {
  constexpr int64_t kPatienceMs = 200;
  sent_identity_version.WaitUntil([](uint32_t sent) { return sent == identity_version; },
                                  NowMs() + kPatienceMs);
}

void ResetIdentityAfterFork() {
  identity = {};
  identity_version = 0;
  identity_is_locked.Set(0);
}

}  // namespace planetrace::agent
