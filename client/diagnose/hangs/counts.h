// Who belongs to each communicator of a job, and how far each of them has come in it.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "client/diagnose/hangs/members.h"

namespace planetrace::report::hang {

// Members are given by their index in Standing::members.
struct Communicator {
  // Where nothing says who belongs, these are all that may.
  std::vector<int> members;
  int unseen = 0;  // How many more it has, or at least 1 if it may have more.
  absl::flat_hash_map<int, int> member_at;  // By the rank in the communicator, and the reverse.
  absl::flat_hash_map<int, int> rank_of;
};

// What is numbered in one sequence: a group's collectives under torch.distributed, one kind of them
// under NCCL, or the sends to or receives from one peer.
struct Lane {
  enum class Kind : uint8_t { kCollectives, kSends, kReceives };

  uint64_t communicator = 0;
  Kind kind = Kind::kCollectives;
  NameId name = kNoName;  // Only where each kind of collective has its own numbers.
  int32_t peer = Collective::kUnknown;

  auto Key() const { return std::tuple(communicator, kind, name, peer); }
  bool operator<(const Lane& other) const { return Key() < other.Key(); }
  bool operator==(const Lane& other) const { return Key() == other.Key(); }
};

class Counts {
 public:
  // The sequence numbers up to which one member has come in one lane.
  struct Count {
    std::optional<int64_t> entered;
    std::optional<int64_t> finished;
    bool has_open = false;
  };

  Counts(const Profile& profile, const Job& job, const Standing& standing);

  Lane LaneOf(const Collective& item);
  Count Of(int member, const Lane& lane) const;
  void SetEntered(int member, const Lane& lane, int64_t sequence) {
    counts_[member][lane].entered = sequence;
  }
  // The reference stays valid.
  const Communicator& CommunicatorOf(uint64_t id);
  bool HasOneCommunicator() const { return claims_.size() <= 1; }

 private:
  struct Claim {
    int member = 0;
    const analysis::Group* group = nullptr;
  };

  void Add(int member, const ProcessProfile& process);

  const Profile& profile_;
  const Job& job_;
  const int member_count_;
  absl::flat_hash_map<int, int> member_of_rank_;
  absl::flat_hash_map<uint64_t, std::vector<Claim>> claims_;
  absl::flat_hash_set<uint64_t> numbered_together_;
  absl::flat_hash_map<NameId, Lane::Kind> kinds_;
  std::vector<std::map<Lane, Count>> counts_;
  std::map<uint64_t, Communicator> communicators_;
};

}  // namespace planetrace::report::hang
