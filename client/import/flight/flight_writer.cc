#include "client/import/flight/flight_writer.h"

#include "client/import/input_file.h"
#include "client/import/torch_names.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/xplane/cuts.h"
#include "proto/xplane/time_base.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

class FlightWriter {
 public:
  FlightWriter(const FlightDump& dump, const FlightEnding& ending, ImportedHost& output)
      : dump_(dump), ending_(ending), output_(output), plane_(output.PlaneOf(kHostPlane, 0)) {}

  absl::Status Write() {
    for (const FlightEntry& entry : dump_.entries) RETURN_IF_ERROR(WriteEntry(entry));
    for (const FlightGroup& group : dump_.groups) {
      DescribeGroup(group);
      AddCount("last_entered", group.last_entered);
      AddCount("last_finished", group.last_finished);
      const uint32_t thread = dump_.entries.empty() ? 0 : dump_.entries.back().thread;
      RETURN_IF_ERROR(WriteEvent(thread, ending_.stop_ns, ending_.stop_ns, "group progress"));
    }
    return absl::OkStatus();
  }

 private:
  using State = FlightEntry::State;

  void AddCount(absl::string_view key, int64_t count) {
    if (count >= 0) stats_.push_back({key, StatValue::Int(count)});
  }

  void AddText(absl::string_view key, absl::string_view text) {
    if (!text.empty()) stats_.push_back({key, StatValue::Text(text)});
  }

  void DescribeGroup(const FlightGroup& group) {
    stats_ = {{stat::kCommunicator, StatValue::Uint(group.communicator)}};
    AddText(stat::kGroupName, group.name);
    AddCount(stat::kCommunicatorRank, group.own_index);
    if (group.members == nullptr) return;
    AddText(stat::kGroupRanks, group.members->text);
    AddCount(stat::kCommunicatorSize, std::ssize(group.members->ranks));
  }

  absl::Status WriteEntry(const FlightEntry& entry) {
    const FlightGroup& group = dump_.groups[entry.group];
    State state = entry.state;
    DescribeGroup(group);
    AddText(stat::kCollective, dump_.texts[entry.name]);
    if (entry.is_transfer()) {
      const FlightChannel& channel = group.channels.at({entry.peer, entry.kind});
      const int64_t number = ++transfers_[&channel];
      if (channel.is_open && number == channel.count) state = State::kOpen;
      // PyTorch's own number counts all peers together, so it differs between the two ends.
      if (dump_.is_whole && !group.has_unnamed_peer) AddCount(stat::kCollectiveSequence, number);
      AddCount(kPeerStatName, entry.peer);
    } else if (!entry.is_p2p && !group.counts_transfers) {
      AddCount(stat::kCollectiveSequence, entry.sequence);
      if (state == State::kRetired && entry.sequence >= group.first_failed) state = State::kFailed;
    }
    AddCount(stat::kCollectiveBytes, entry.bytes);
    AddText(stat::kCollectiveType, dump_.texts[entry.type]);
    AddText("call_site", dump_.texts[entry.call_site]);
    AddText("frames", dump_.texts[entry.frames]);
    if (entry.duration_ms >= 0)
      stats_.push_back({"duration_ms", StatValue::Double(entry.duration_ms)});
    // A dump says when PyTorch noticed an end, which may be long after it. So only what never ended
    // has a length, and the rest is marked, which keeps it out of the analyses of speed.
    const bool never_ended =
        state == State::kFailed || (state == State::kOpen && ending_.stands_still);
    AddText(stat::kCut, !never_ended            ? kCutByLoss
                        : state == State::kOpen ? kCutAtStop
                                                : kCutByAbort);
    const int64_t end_ns = never_ended ? ending_.stop_ns : entry.created_ns;
    return WriteEvent(entry.thread, entry.created_ns, end_ns, dump_.texts[entry.name]);
  }

  // `thread` is the text of its name and, on a second line, its id.
  absl::Status WriteEvent(uint32_t thread, int64_t start_ns, int64_t end_ns,
                          absl::string_view name) {
    const auto [entry, is_new] = lines_.try_emplace(thread);
    LineInfo& line = entry->second;
    if (is_new) {
      const std::string& text = dump_.texts[thread];
      line = {static_cast<int64_t>(lines_.size()), LineKind::kCollectives,
              text.substr(0, text.find('\n')), dump_.start_ns};
    }
    const auto to_ps = [](int64_t ns) { return std::min(ns, kTimelineNs) * 1000; };
    plane_.Add(plane_.RunOf(line), to_ps(start_ns - dump_.start_ns), to_ps(end_ns - start_ns), name,
               stats_);
    return output_.FlushIfFull(plane_);
  }

  const FlightDump& dump_;
  const FlightEnding& ending_;
  ImportedHost& output_;
  ChunkBuilder& plane_;
  std::map<uint32_t, LineInfo> lines_;
  std::map<const FlightChannel*, int64_t> transfers_;
  std::vector<NamedStat> stats_;
};

}  // namespace

absl::StatusOr<ImportedHost> WriteFlightDump(const FlightDump& dump, const FlightEnding& ending,
                                             int32_t world_size) {
  ASSIGN_OR_RETURN(ImportedHost output, ImportedHost::Create());
  v1::Process& process = output.process();
  process.set_rank(dump.rank);
  process.set_world_size(world_size);
  process.set_command("flight recorder");
  auto& counts = *process.mutable_counts();
  if (world_size == 0 && dump.rank != kNoRank) counts[kRankFromNameCount] = 1;
  if (dump.overwritten_entries > 0)
    counts["entries before the ring's oldest"] = dump.overwritten_entries;
  if (dump.batched_entries > 0) counts["entries folded into a batch"] = dump.batched_entries;
  if (dump.broken_entries > 0) {
    process.set_dropped(dump.broken_entries);
    Degrade(process, kPartial,
            absl::StrCat(Plural(dump.broken_entries, "entry", "entries"), " of ",
                         ValidUtf8(dump.path.string()), " had no usable name, group or time"));
  }
  if (dump.rank == kNoRank) {
    AddNote(output.host(), "nothing gives this dump's rank: end its file's name with the rank");
  }
  RETURN_IF_ERROR(FlightWriter(dump, ending, output).Write());
  output.Cover(ending.stop_ns);
  output.clues().path = dump.path;
  RETURN_IF_ERROR(output.Close(ProfileStem(dump.path)));
  return output;
}

}  // namespace planetrace
