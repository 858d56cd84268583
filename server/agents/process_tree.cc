#include "server/agents/process_tree.h"

#include <optional>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "proto/base/machine_name.h"

namespace planetrace {

struct ProcessTree::Node {
  // It is set when the node is made, so no lineage can make a circle.
  std::shared_ptr<Node> parent;
  int depth = 0;
  std::optional<RankClaim> claim;  // Empty for a process with no agent, such as a shell.
  std::string name;
  // Every launch that it has had. A child may have inherited an earlier one.
  std::vector<std::string> launches;
  // The latest claims to a rank among its descendants, also of those that have ended.
  std::vector<RankClaim> descendants;
};

namespace {

using Node = ProcessTree::Node;

constexpr int kMaxTreeDepth = 64;
constexpr size_t kMostRemembered = 32;

template <typename Value>
void RememberLatest(std::vector<Value>& values, const Value& value) {
  std::erase(values, value);
  if (values.size() == kMostRemembered) values.erase(values.begin());
  values.push_back(value);
}

std::string VariableOf(const RankClaim& claim) {
  return claim.launch.substr(0, claim.launch.find(','));
}

const Node* NearestAncestorWithClaim(const Node& node) {
  const Node* ancestor = node.parent.get();
  while (ancestor != nullptr && !ancestor->claim) ancestor = ancestor->parent.get();
  return ancestor;
}

// Whether a descendant has a rank that it did not merely inherit from `ancestor`.
bool IsNewRank(const RankClaim& claim, const Node& ancestor) {
  if (claim.rank_is_own) return true;
  if (claim.rank == kNoRank) return false;
  const RankClaim& above = *ancestor.claim;
  if (above.rank_is_own && above.rank == claim.rank) return false;
  if (above.hands_out_ranks && !above.rank_is_own) return true;
  return !absl::c_linear_search(ancestor.launches, claim.launch);
}

// The latest rank that the process has started, unless it is one of them, as Lightning's first is.
const RankClaim* RankLaunchedBy(const Node& node) {
  const RankClaim& own = *node.claim;
  if (own.rank_is_own) return nullptr;
  const RankClaim* launched = nullptr;
  bool is_their_peer = own.rank != kNoRank && !own.hands_out_ranks;
  for (const RankClaim& claim : node.descendants) {
    if (!IsNewRank(claim, node)) continue;
    launched = &claim;
    is_their_peer = is_their_peer && claim.rank != own.rank && claim.world_size == own.world_size &&
                    (claim.rank_is_own || VariableOf(claim) == VariableOf(own));
  }
  return is_their_peer ? nullptr : launched;
}

// Ranks that name no job are taken for one job if their worlds are of one size.
std::string JobOfRank(const RankClaim& claim) {
  if (!claim.job.empty()) return claim.job;
  return claim.world_size > 0 ? absl::StrCat("world-of-", claim.world_size) : "world";
}

void SetIdentity(v1::Process& process, const std::string& job, const char* role,
                 const RankClaim& ranks = {}) {
  process.set_job(job);
  process.set_role(role);
  process.set_rank(ranks.rank);
  process.set_local_rank(ranks.local_rank);
  process.set_world_size(ranks.world_size);
}

void DescribeNode(const Node& node, v1::Process& process) {
  const RankClaim& claim = *node.claim;
  if (const RankClaim* launched = RankLaunchedBy(node)) {
    return SetIdentity(process, JobOfRank(*launched), kLauncherRole);
  }
  const Node* ancestor = NearestAncestorWithClaim(node);
  if (ancestor == nullptr ? claim.rank != kNoRank : IsNewRank(claim, *ancestor)) {
    return SetIdentity(process, JobOfRank(claim), kRankRole, claim);
  }
  if (ancestor == nullptr) {
    return SetIdentity(process, claim.job.empty() ? node.name : claim.job, kOtherRole);
  }
  DescribeNode(*ancestor, process);
  process.set_role(process.rank() != kNoRank ? kWorkerRole : kOtherRole);
}

}  // namespace

std::string NameOfLoneProcess(int32_t pid) { return absl::StrCat("pid-", pid, "@", MachineName()); }

std::shared_ptr<Node> ProcessTree::Place(uid_t uid, const std::vector<std::string>& lineage) {
  const absl::MutexLock lock(&mutex_);
  if (nodes_.size() >= size_to_prune_at_) {
    absl::erase_if(nodes_, [](const auto& entry) { return entry.second.expired(); });
    size_to_prune_at_ = 2 * nodes_.size() + 256;
  }
  std::shared_ptr<Node> node;
  for (size_t i = std::min<size_t>(lineage.size(), kMaxTreeDepth); i-- > 0;) {
    std::weak_ptr<Node>& known = nodes_[absl::StrCat(uid, " ", lineage[i])];
    std::shared_ptr<Node> child = known.lock();
    if (child == nullptr) {
      known = child = std::make_shared<Node>();
      if (node != nullptr && node->depth < kMaxTreeDepth) {
        child->parent = node;
        child->depth = node->depth + 1;
      }
    }
    node = child;
  }
  return node != nullptr ? node : std::make_shared<Node>();
}

void ProcessTree::SetClaim(Node& node, const RankClaim& claim,
                           const std::vector<std::string>& launches, const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  node.claim = claim;
  node.name = name;
  for (const std::string& launch : launches) RememberLatest(node.launches, launch);
  if (claim.rank == kNoRank) return;
  for (Node* ancestor = node.parent.get(); ancestor != nullptr; ancestor = ancestor->parent.get()) {
    RememberLatest(ancestor->descendants, claim);
  }
}

void ProcessTree::Describe(const Node& node, v1::Process& process) const {
  const absl::MutexLock lock(&mutex_);
  if (node.claim) DescribeNode(node, process);
}

}  // namespace planetrace
