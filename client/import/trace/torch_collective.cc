#include "client/import/trace/torch_collective.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/import/torch_names.h"
#include "proto/xplane/frame.h"

namespace planetrace {
namespace {

NamedStat* FindIn(std::vector<NamedStat>& stats, absl::string_view key) {
  const auto found = std::find_if(stats.begin(), stats.end(),
                                  [&](const NamedStat& stat) { return stat.key == key; });
  return found == stats.end() ? nullptr : &*found;
}

// -1 if there is none.
int64_t NumberIn(std::vector<NamedStat>& stats, absl::string_view key) {
  const NamedStat* stat = FindIn(stats, key);
  return stat != nullptr && stat->value.is_integer() ? stat->value.AsInt() : -1;
}

// PyTorch shortens a list of over 30 ranks to "[0, 2, 4, ..., 126]", or in early versions to
// "[0, 2, 4, ...]". The rest follow only if something confirms that they are spaced like the first.
std::vector<int> ExpandShortenedRanks(absl::string_view list, int64_t size, bool is_evenly_spaced) {
  const size_t dots = list.find(", ...");
  std::vector<int> ranks = ParseTorchRanks(absl::StrCat(list.substr(0, dots), "]"));
  if (ranks.size() < 2 || size < std::ssize(ranks) || size > kMaxTorchRanks) return {};
  const int64_t step = ranks[1] - ranks[0];
  const int64_t last = ranks[0] + step * (size - 1);
  const auto is_uneven = [&](int a, int b) { return b - a != step; };
  const bool is_confirmed = absl::EndsWith(list, "...]")
                                ? is_evenly_spaced
                                : absl::EndsWith(list, absl::StrCat(" ", last, "]"));
  if (!is_confirmed || step <= 0 || last >= kMaxTorchRanks ||
      std::adjacent_find(ranks.begin(), ranks.end(), is_uneven) != ranks.end()) {
    return {};
  }
  while (std::ssize(ranks) < size) ranks.push_back(static_cast<int>(ranks.back() + step));
  return ranks;
}

// On a send or a receive, PyTorch's "Rank" is the peer's rank in the group, and "Dst Rank" or
// "Src Rank" is the peer's rank in the job. Other writers take the names at their word: "Rank" is
// the process's own, and the other counts within the group too. Returns -1 if the peer is unknown.
int64_t PeerOfTransfer(int64_t rank_argument, int64_t other_end, std::span<const int> members,
                       int own_index) {
  if (rank_argument < 0) return IndexInGroup(members, other_end);
  const bool is_own = own_index >= 0 ? rank_argument == own_index
                                     : other_end >= 0 && rank_argument < std::ssize(members) &&
                                           members[rank_argument] != other_end;
  if (!is_own) return rank_argument;
  return other_end < std::ssize(members) ? other_end : IndexInGroup(members, other_end);
}

}  // namespace

void AddCollectiveStats(absl::FunctionRef<std::optional<StatValue>(absl::string_view)> find,
                        std::vector<NamedStat>& stats) {
  const auto text = [&](absl::string_view key) {
    const std::optional<StatValue> value = find(key);
    return value ? value->ToString() : "";
  };
  if (const std::optional<StatValue> name = find(kCollectiveNameArgument)) {
    stats.push_back({stat::kCollective, *name});
  }
  // Kineto has no communicator id, but every member knows the group by its name and ranks.
  if (const std::string group = text("Process Group Name"); !group.empty()) {
    stats.push_back(
        {stat::kCommunicator, StatValue::Int(Crc32(text("Process Group Ranks"), Crc32(group)))});
  }
  for (const auto& [key, to] : {std::pair{"Seq", stat::kCollectiveSequence},
                                {"Group size", stat::kCommunicatorSize},
                                {"Rank", stat::kCommunicatorRank}}) {
    const std::optional<StatValue> value = find(key);
    if (value && !value->is_text() && value->AsInt() >= 0)
      stats.push_back({to, StatValue::Int(value->AsInt())});
  }
  // The whole buffer, as in a live capture: an all-gather's input is only one rank's share.
  const int64_t elements = std::max(find("In msg nelems").value_or(StatValue()).AsInt(),
                                    find("Out msg nelems").value_or(StatValue()).AsInt());
  int64_t bytes = 0;
  if (!__builtin_mul_overflow(elements, ElementTypeOf(text("dtype")).bytes, &bytes) && bytes > 0) {
    stats.push_back({stat::kCollectiveBytes, StatValue::Int(bytes)});
  }
}

const TorchGroups::Members& TorchGroups::MembersOf(absl::string_view list, int64_t size,
                                                   bool is_evenly_spaced) {
  constexpr size_t kMaxRememberedRanks = 1 << 22;
  if (remembered_ranks_ > kMaxRememberedRanks) {
    members_.clear();
    remembered_ranks_ = 0;
  }
  const auto [entry, is_new] =
      members_.try_emplace(absl::StrCat(list, size, is_evenly_spaced ? "+" : ""));
  Members& members = entry->second;
  if (!is_new) return members;
  const bool is_world = size > 0 && size == world_size_ && size <= kMaxTorchRanks;
  if (absl::StrContains(list, ", ...")) {
    members.ranks = ExpandShortenedRanks(list, size, is_evenly_spaced || is_world);
  } else if (is_world && list.size() <= 2) {
    // Some versions list no ranks for the default group.
    members.ranks.resize(size);
    std::iota(members.ranks.begin(), members.ranks.end(), 0);
  } else {
    members.ranks = ParseTorchRanks(list);
  }
  members.text = GroupRanksText(members.ranks);
  members.own_index = IndexInGroup(members.ranks, rank_);
  remembered_ranks_ += members.ranks.size() + entry->first.size() + sizeof(Members);
  return members;
}

void TorchGroups::Complete(std::vector<NamedStat>& stats) {
  const NamedStat* name = FindIn(stats, stat::kCollective);
  if (name == nullptr) return;
  const bool is_send = name->value.text == "send";
  const bool is_transfer = is_send || name->value.text == "recv";
  // "Seq" counts a process's transfers with all peers together, so a send's is not its receive's.
  std::erase_if(stats, [&](const NamedStat& stat) {
    return is_transfer && stat.key == stat::kCollectiveSequence;
  });
  if (NamedStat* type = FindIn(stats, stat::kCollectiveType); type != nullptr) {
    type_ = ElementTypeOf(type->value.text).name;
    type->value = StatValue::Text(type_);
  }
  // A trace that planetrace exported has the rest already.
  for (const absl::string_view key : {stat::kGroupName, stat::kGroupRanks, kPeerStatName}) {
    if (FindIn(stats, key) != nullptr) return;
  }
  const NamedStat* list = FindIn(stats, "Process Group Ranks");
  const Members& members =
      MembersOf(list == nullptr ? "" : list->value.text, NumberIn(stats, stat::kCommunicatorSize),
                NumberIn(stats, "Global rank stride") > 0);
  if (const NamedStat* group = FindIn(stats, "Process Group Name"); group != nullptr) {
    group_ = group->value.ToString();
    stats.push_back({stat::kGroupName, StatValue::Text(group_)});
  }
  if (!members.text.empty()) stats.push_back({stat::kGroupRanks, StatValue::Text(members.text)});

  const int64_t rank_argument = NumberIn(stats, stat::kCommunicatorRank);
  int64_t own_index = members.own_index;
  if (is_transfer) {
    const int64_t peer =
        PeerOfTransfer(rank_argument, NumberIn(stats, is_send ? "Dst Rank" : "Src Rank"),
                       members.ranks, members.own_index);
    if (peer >= 0) stats.push_back({kPeerStatName, StatValue::Int(peer)});
    if (own_index < 0 && peer != rank_argument) own_index = rank_argument;
  } else if (rank_argument >= 0) {
    own_index = rank_argument;
  }
  std::erase_if(stats, [](const NamedStat& stat) { return stat.key == stat::kCommunicatorRank; });
  if (own_index >= 0) stats.push_back({stat::kCommunicatorRank, StatValue::Int(own_index)});
}

}  // namespace planetrace
