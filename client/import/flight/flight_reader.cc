#include "client/import/flight/flight_reader.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/import/imported_host.h"
#include "client/import/torch_names.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/xplane/string_interner.h"

namespace planetrace {
namespace {

constexpr size_t kMaxFlightEntries = 1 << 20;
constexpr size_t kMaxFlightGroups = 4096;
constexpr size_t kMaxFlightNameBytes = 512;
constexpr size_t kMaxFlightFrames = 256;
constexpr size_t kMaxFlightThreads = 1024;
// Past the first of these, entries keep no stacks. Past the second, the dump is refused.
constexpr size_t kMaxFlightStackBytes = 48 << 20;
constexpr size_t kMaxFlightTextBytes = 64 << 20;
constexpr int64_t kDefaultTimeoutMs = 600'000;  // NCCL's.
constexpr int64_t kMaxTimeoutMs = 24 * 3'600'000;
// Far beyond any job, and far from where adding to it would overflow.
constexpr int64_t kMaxFlightCount = int64_t{1} << 60;

struct FlightOperation {
  absl::string_view letters;  // Found in PyTorch's name, once it has no underscores or capitals.
  absl::string_view name;
  bool needs_all = false;
  bool counts_output = false;  // Its size is that of its output, and not of its input.
};

// The first that matches counts, so "all_reduce_barrier" is a barrier.
constexpr FlightOperation kFlightOperations[] = {
    {.letters = "barrier", .name = "barrier", .needs_all = true},
    {.letters = "allreduce", .name = "all_reduce", .needs_all = true},
    {.letters = "allgather", .name = "all_gather", .needs_all = true, .counts_output = true},
    {.letters = "reducescatter", .name = "reduce_scatter", .needs_all = true},
    {.letters = "alltoall", .name = "all_to_all"},
    {.letters = "broadcast", .name = "broadcast"},
    {.letters = "reduce", .name = "reduce"},
    {.letters = "gather", .name = "gather"},
    {.letters = "scatter", .name = "scatter", .counts_output = true},
    {.letters = "send", .name = "send"},
    {.letters = "recv", .name = "recv", .counts_output = true}};

class FlightReader {
 public:
  FlightReader(const DataTree& tree, FlightMemberLists& lists) : tree_(tree), lists_(lists) {}

  absl::StatusOr<FlightDump> Read() && {
    // The first version is a bare list of entries.
    const bool is_bare = tree_.KindOf(tree_.root) == DataTree::Kind::kList;
    const auto entries = tree_.List(is_bare ? tree_.root : tree_.Find(tree_.root, "entries"));
    if (entries.size() > kMaxFlightEntries) {
      return absl::OutOfRangeError(
          absl::StrCat("past the limit of ", Plural(kMaxFlightEntries, "entry", "entries")));
    }
    const Id config = tree_.Find(tree_.root, "pg_config");
    ReadGroups(config);
    ReadStatuses(tree_.Find(tree_.root, "pg_status"));
    for (const Id entry : entries) dump_.broken_entries += ReadEntry(entry) ? 0 : 1;
    if (tree_.IsOverread()) {
      return absl::OutOfRangeError("built of references to far more data than it holds");
    }
    if (texts_.bytes() > kMaxFlightTextBytes) {
      return absl::OutOfRangeError(
          absl::StrCat("past the limit of ", FormatBytes(kMaxFlightTextBytes), " of names"));
    }
    if (dump_.entries.empty() && tree_.KindOf(config) != DataTree::Kind::kDictionary) {
      return absl::InvalidArgumentError("data of some other kind, and no flight-recorder dump");
    }
    const int64_t rank = Count(tree_.root, "rank");
    if (rank >= 0 && rank < kMaxTorchRanks) dump_.rank = static_cast<int32_t>(rank);
    return std::move(dump_);
  }

 private:
  using Id = DataTree::Id;

  // kNotInDump if it is absent or negative.
  int64_t Count(Id dictionary, absl::string_view key) const {
    const int64_t count = tree_.Integer(tree_.Find(dictionary, key)).value_or(kNotInDump);
    return count < 0 || count > kMaxFlightCount ? kNotInDump : count;
  }

  // 0 if it is absent or out of range.
  int64_t Time(Id entry, absl::string_view key) const {
    const int64_t time_ns = tree_.Integer(tree_.Find(entry, key)).value_or(0);
    return time_ns < 0 || time_ns > kLatestImportNs ? 0 : time_ns;
  }

  std::string Name(Id id) const {
    if (tree_.KindOf(id) == DataTree::Kind::kInteger) return absl::StrCat(*tree_.Integer(id));
    return ValidUtf8(tree_.Text(id).substr(0, kMaxFlightNameBytes));
  }

  uint32_t Intern(const std::string& text) {
    if (text.empty() || texts_.bytes() > kMaxFlightTextBytes) return 0;
    return texts_.Intern(text, [&] {
      dump_.texts.push_back(text);
      return static_cast<uint32_t>(dump_.texts.size() - 1);
    });
  }

  // Each becomes a line of the session, so those past the limit share one.
  uint32_t ThreadOf(Id entry) {
    const std::string text = absl::StrCat(Name(tree_.Find(entry, "thread_name")), "\n",
                                          Name(tree_.Find(entry, "thread_id")));
    if (threads_.size() < kMaxFlightThreads) threads_.insert(text);
    return Intern(threads_.contains(text) ? text : "other threads");
  }

  // Null past the limit. It is valid until the next call.
  FlightGroup* GroupNamed(const std::string& name) {
    if (dump_.groups.size() == kMaxFlightGroups && !groups_.contains(name)) return nullptr;
    const auto [entry, is_new] = groups_.try_emplace(name, dump_.groups.size());
    if (is_new) dump_.groups.push_back({.name = name});
    return &dump_.groups[entry->second];
  }

  // They are a text like "[0, 1]", or in version 1 a list.
  std::shared_ptr<const FlightMembers> MembersOf(Id ranks) {
    const auto number = [&](std::string* out, Id rank) {
      absl::StrAppend(out, tree_.Integer(rank).value_or(-1));
    };
    std::string text(tree_.Text(ranks));
    if (text.empty()) text = absl::StrCat("[", absl::StrJoin(tree_.List(ranks), ",", number), "]");
    const auto [entry, is_new] = lists_.try_emplace(text);
    if (!is_new) return entry->second;
    FlightMembers members{ParseTorchRanks(text)};
    if (members.ranks.empty()) return nullptr;
    members.text = GroupRanksText(members.ranks);
    members.highest = *std::max_element(members.ranks.begin(), members.ranks.end());
    return entry->second = std::make_shared<const FlightMembers>(std::move(members));
  }

  void ReadGroups(Id config) {
    const std::span<const Id> items = tree_.KeysAndValues(config);
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const std::string name = Name(items[i]);
      // Where gloo lists its groups before they have names, each replaces the one before.
      FlightGroup* group = name.empty() ? nullptr : GroupNamed(name);
      if (group == nullptr) continue;
      const Id ranks = tree_.Find(items[i + 1], "ranks");
      group->members = MembersOf(ranks == DataTree::kNone ? items[i + 1] : ranks);
      group->is_default = tree_.Text(tree_.Find(items[i + 1], "desc")) == "default_pg";
    }
  }

  void ReadStatuses(Id statuses) {
    const std::span<const Id> items = tree_.KeysAndValues(statuses);
    for (size_t i = 0; i + 1 < std::min(items.size(), 2 * kMaxFlightGroups); i += 2) {
      dump_.statuses[tree_.Integer(items[i]).value_or(kNotInDump)] = {
          Count(items[i + 1], "last_enqueued_collective"),
          Count(items[i + 1], "last_completed_collective")};
    }
    dump_.statuses.erase(kNotInDump);
  }

  bool ReadEntry(Id id) {
    FlightEntry entry{.record = Count(id, "record_id"), .created_ns = Time(id, "time_created_ns")};
    if (entry.created_ns == 0) {
      entry.created_ns = 1000 * std::min(Time(id, "time_created_us"), kLatestImportNs / 1000);
    }
    const std::string title = Name(tree_.Find(id, "profiling_name"));
    if (entry.created_ns == 0 || title.empty()) return false;
    const std::span<const Id> names = tree_.List(tree_.Find(id, "process_group"));
    FlightGroup* group = GroupNamed(Name(names.empty() ? tree_.Find(id, "pg_id") : names[0]));
    if (group == nullptr) return false;
    entry.group = static_cast<uint32_t>(group - dump_.groups.data());
    group->local_id = Count(id, "pg_id");
    if (names.size() > 1 && tree_.Text(names[1]) == "default_pg") group->is_default = true;

    ReadOperation(id, title, *group, entry);
    entry.sequence = Count(id, "collective_seq_id");
    if (entry.sequence == kNotInDump) {
      entry.sequence = Count(id, "seq_id");
      group->counts_transfers = group->counts_transfers || entry.is_transfer();
    }
    entry.transfer_sequence = Count(id, "p2p_seq_id");
    entry.is_p2p = entry.is_transfer() || Count(id, "is_p2p") > 0;
    const int64_t timeout_ms = Count(id, "timeout_ms");
    entry.timeout_ns =
        1'000'000 * (timeout_ms > 0 ? std::min(timeout_ms, kMaxTimeoutMs) : kDefaultTimeoutMs);
    entry.duration_ms = tree_.Real(tree_.Find(id, "duration_ms")).value_or(kNotInDump);
    entry.thread = ThreadOf(id);
    ReadState(id, entry);
    ReadFrames(tree_.List(tree_.Find(id, "frames")), entry);
    dump_.entries.push_back(entry);
    return true;
  }

  // `title` is like "nccl:all_reduce", "nccl:send 0->1" or "gloo:recv 1<-?".
  void ReadOperation(Id id, absl::string_view title, FlightGroup& group, FlightEntry& entry) {
    if (const size_t colon = title.rfind(':'); colon != absl::string_view::npos) {
      if (dump_.backend.empty()) dump_.backend = std::string(title.substr(0, colon));
      title.remove_prefix(colon + 1);
    }
    const std::pair<absl::string_view, absl::string_view> words = absl::StrSplit(title, ' ');
    std::string letters = absl::AsciiStrToLower(words.first);
    std::erase(letters, '_');
    const auto* known = std::find_if(
        std::begin(kFlightOperations), std::end(kFlightOperations),
        [&](const FlightOperation& one) { return absl::StrContains(letters, one.letters); });
    const FlightOperation operation =
        known == std::end(kFlightOperations) ? FlightOperation{.name = words.first} : *known;
    entry.name = Intern(operation.name.empty() ? "unnamed" : std::string(operation.name));
    entry.needs_all = operation.needs_all;
    if (operation.name == "send") entry.kind = FlightEntry::Kind::kSend;
    if (operation.name == "recv") entry.kind = FlightEntry::Kind::kReceive;
    if (absl::EndsWith(letters, "coalesced")) entry.kind = FlightEntry::Kind::kEndOfBatch;
    if (entry.is_transfer()) {
      const std::pair<absl::string_view, absl::string_view> ends =
          absl::StrSplit(words.second, operation.counts_output ? "<-" : "->");
      group.own_index = IndexIn(ends.first).value_or(group.own_index);
      entry.peer = IndexIn(ends.second).value_or(kNotInDump);
    }
    if (operation.name == "barrier") return;
    // Some versions list a tensor that is used in place on only one side.
    const bool is_in_place = operation.name == "recv" || operation.name == "broadcast";
    if (!ReadPayload(id, operation.counts_output, entry) && is_in_place) {
      ReadPayload(id, !operation.counts_output, entry);
    }
  }

  static std::optional<int32_t> IndexIn(absl::string_view text) {
    int32_t index = 0;
    const bool is_index = absl::SimpleAtoi(text, &index) && index >= 0 && index < kMaxTorchRanks;
    return is_index ? std::optional(index) : std::nullopt;
  }

  // False if there are no tensors on that side.
  bool ReadPayload(Id id, bool of_output, FlightEntry& entry) {
    const auto tensors = tree_.List(tree_.Find(id, of_output ? "output_sizes" : "input_sizes"));
    const auto types = tree_.List(tree_.Find(id, of_output ? "output_dtypes" : "input_dtypes"));
    if (tensors.empty() || tensors.size() != types.size()) return !tensors.empty();
    int64_t total = 0;
    bool is_known = true;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const ElementType type = ElementTypeOf(Name(types[i]));
      const uint32_t name = Intern(type.name);
      entry.type = i == 0 || entry.type == name ? name : 0;
      int64_t bytes = type.bytes;
      is_known = is_known && bytes > 0;
      for (const Id dimension : tree_.List(tensors[i])) {
        const int64_t size = tree_.Integer(dimension).value_or(-1);
        is_known = is_known && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
      }
      is_known = is_known && !__builtin_add_overflow(total, bytes, &total);
    }
    if (is_known) entry.bytes = total;
    return true;
  }

  void ReadState(Id id, FlightEntry& entry) {
    const int64_t completed_ns = Time(id, "time_discovered_completed_ns");
    const int64_t retired = Count(id, "retired");
    if (completed_ns > 0 || tree_.Text(tree_.Find(id, "state")) == "completed") {
      entry.state = FlightEntry::State::kFinished;
    } else if (retired > 0) {
      entry.state = FlightEntry::State::kRetired;
    }
    // NCCL's watchdog retires what it finds completed. If it has not yet, the dump found that out.
    const bool is_time_of_dump = completed_ns > 0 && retired == 0;
    dump_.was_written_at_stop = dump_.was_written_at_stop || is_time_of_dump;
    dump_.stop_ns = std::max(dump_.stop_ns, completed_ns);
  }

  // The innermost comes first, and C++ frames are among them if the job asked for those.
  void ReadFrames(std::span<const Id> frames, FlightEntry& entry) {
    frames = frames.first(std::min(frames.size(), kMaxFlightFrames));
    if (frames.empty() || texts_.bytes() > kMaxFlightStackBytes) return;
    const auto [known, is_new] = stacks_.try_emplace(std::vector(frames.begin(), frames.end()));
    if (is_new) {
      std::vector<std::string> lines;
      std::string call_site;
      for (const Id frame : frames) {
        const std::string file = Name(tree_.Find(frame, "filename"));
        if (!absl::EndsWith(file, ".py") && !absl::StartsWith(file, "<")) continue;
        lines.push_back(absl::StrCat(file, ":", std::max<int64_t>(Count(frame, "line"), 0), " ",
                                     Name(tree_.Find(frame, "name"))));
        if (call_site.empty() && !absl::StrContains(file, "/torch/")) call_site = lines.back();
      }
      known->second = {Intern(absl::StrJoin(lines.rbegin(), lines.rend(), "\n")),
                       Intern(call_site)};
    }
    std::tie(entry.frames, entry.call_site) = known->second;
  }

  const DataTree& tree_;
  FlightMemberLists& lists_;
  FlightDump dump_;
  StringInterner texts_;
  absl::flat_hash_set<std::string> threads_;
  absl::flat_hash_map<std::string, size_t> groups_;
  // A pickle has each frame once, so equal stacks have equal ids.
  absl::flat_hash_map<std::vector<Id>, std::pair<uint32_t, uint32_t>> stacks_;
};

}  // namespace

absl::StatusOr<FlightDump> ReadFlightDump(const DataTree& tree, FlightMemberLists& lists) {
  return FlightReader(tree, lists).Read();
}

}  // namespace planetrace
