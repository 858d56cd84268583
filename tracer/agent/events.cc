#include "tracer/agent/events.h"

#include <algorithm>
#include <new>

#include "tracer/agent/lost_ends.h"

namespace planetrace::agent {
namespace {

using abi::RecordHead;
using abi::RecordType;

// What each text gets when a record would be too large. With it, any record fits.
constexpr uint32_t kShortTextBytes = 480;

std::atomic<uint64_t> ranges_started;

// A name as a record holds it: an id, or else text.
struct ResolvedName {
  uint32_t id = 0;
  uint32_t level = 0;  // The event's.
  std::string_view text;
};

// What a record carries of its event's level: all of it if the daemon asked for that, or else 0.
inline uint32_t LevelTag(const Writer& writer, uint32_t level) {
  return level & writer.thread().level_mask;
}

inline uint32_t ShortValue(const Writer& writer, uint32_t name_id, uint32_t level) {
  return LevelTag(writer, level) << abi::kShortLevelShift | name_id;
}

// NCCL's records share a track with the tracing API's.
Source SourceOfRecord(RecordType type, Track track) {
  const bool is_nccls = type == RecordType::kCollective && track != Track::kDistributed;
  return is_nccls ? Source::kNccl : abi::SourceOf(track);
}

// The rare paths are kept out of line, and take plain values, so that they cost the others nothing.

__attribute__((noinline, cold)) void CountShortened(ThreadState& thread, RecordType type,
                                                    Track track, int level) {
  thread.region->accounts().Count(abi::Tally::kShortenedTexts, SourceOfRecord(type, track), level,
                                  Ticks());
}

__attribute__((noinline, cold)) void CountDrop(ThreadState& thread, RecordType type, Track track,
                                               int level, uint64_t ticks) {
  thread.region->accounts().CountDrop(SourceOfRecord(type, track), level, ticks);
}

inline ResolvedName Resolve(const Writer& writer, RecordType type, Track track, const Name& name) {
  const auto shortened = [&](std::string_view text) -> std::string_view {
    if (text.size() <= abi::kMaxNameBytes) [[likely]] {
      return text;
    }
    CountShortened(writer.thread(), type, track, name.level);
    return {text.data(), abi::kMaxNameBytes};
  };
  if (name.cache == nullptr) {
    const std::string_view text = shortened({name.text, name.size});
    return {name.interned ? writer.InternName(text) : 0, name.level, text};
  }
  const std::atomic_ref cache(*name.cache);
  const uint64_t cached = cache.load(std::memory_order_acquire);
  if (IsCachedIn(writer.epoch(), cached))
    return {static_cast<uint32_t>(cached) & abi::kNameIdMask, name.level};
  const std::string_view text = shortened(name.text == nullptr ? "" : name.text);
  const uint32_t id = writer.InternName(text);
  if (id != 0) {
    cache.store(uint64_t{writer.epoch()} << 32 | ShortValue(writer, id, name.level),
                std::memory_order_release);
  }
  return {id, name.level, text};
}

inline uint32_t TextSizeOf(const planetrace_arg& arg, uint32_t limit) {
  const bool has_text = arg.type == PLANETRACE_ARG_TEXT && arg.value.as_text != nullptr;
  return has_text ? std::min(arg.text_size, limit) : 0;
}

// Most names are short, and a call to memcpy costs as much as all the rest of their record.
inline void CopyText(char* to, const char* from, size_t size) {
  constexpr size_t kBlock = 16;
  if (size < kBlock || size > 4 * kBlock) {
    if (size != 0) memcpy(to, from, size);
    return;
  }
  memcpy(to, from, kBlock);
  if (size > 2 * kBlock) memcpy(to + kBlock, from + kBlock, kBlock);
  if (size > 3 * kBlock) memcpy(to + 2 * kBlock, from + 2 * kBlock, kBlock);
  memcpy(to + size - kBlock, from + size - kBlock, kBlock);
}

// What follows a wide record's head.
struct WideContent {
  static constexpr size_t kFixedBytes = sizeof(RecordHead) + sizeof(abi::WideBody);
  // A key is measured as it is copied, so there must be room for the longest.
  static constexpr size_t kArgRoom = sizeof(abi::ArgHead) + abi::Padded(abi::kMaxKeyBytes) + 8;

  size_t NameBytes() const { return name.id != 0 ? 0 : name.text.size(); }
  size_t Room() const {
    size_t room = kFixedBytes + abi::Padded(NameBytes()) + args.size() * kArgRoom;
    for (const planetrace_arg& arg : args) room += TextSizeOf(arg, text_limit);
    return room;
  }

  // Returns the record's size.
  uint32_t WriteTo(char* record, uint32_t level_tag) const {
    const auto name_bytes = static_cast<uint32_t>(NameBytes());
    const auto flags = static_cast<uint16_t>(level_tag << abi::kWideLevelShift | (name.id != 0));
    new (record + sizeof(RecordHead)) abi::WideBody{id, name.id != 0 ? name.id : name_bytes, flags,
                                                    static_cast<uint16_t>(args.size())};
    CopyText(record + kFixedBytes, name.text.data(), name_bytes);
    char* to = record + kFixedBytes + abi::Padded(name_bytes);
    for (const planetrace_arg& arg : args) {
      char* key = to + sizeof(abi::ArgHead);
      const char* from = arg.key != nullptr ? arg.key : "";
      size_t key_size = 0;
      while ((key[key_size] = from[key_size]) != '\0' && ++key_size < abi::kMaxKeyBytes) {
      }
      const uint32_t text_size = TextSizeOf(arg, text_limit);
      if (text_size != 0) CopyText(key + key_size, arg.value.as_text, text_size);
      new (to) abi::ArgHead{static_cast<abi::ArgType>(arg.type), static_cast<uint16_t>(key_size),
                            text_size, arg.type == PLANETRACE_ARG_TEXT ? 0 : arg.value.as_uint};
      to = key + abi::Padded(key_size + text_size);
    }
    return static_cast<uint32_t>(to - record);
  }

  ResolvedName name;
  uint64_t id;
  Args args;
  uint32_t text_limit = abi::kMaxRecordBytes;
};
static_assert(WideContent::kFixedBytes + abi::kMaxNameBytes +
                  abi::kMaxArgs * (WideContent::kArgRoom + kShortTextBytes) <=
              abi::kMaxRecordBytes);

// The limit on each argument's text with which a record fits. It takes plain values, since handing
// it the caller's WideContent would move that from registers to memory for every record.
__attribute__((noinline, cold)) uint32_t FittingTextLimit(size_t name_bytes, Args args) {
  WideContent content{.args = args};
  while (content.Room() + abi::Padded(name_bytes) > abi::kMaxRecordBytes) {
    content.text_limit = std::max(content.text_limit / 2, kShortTextBytes);
  }
  return content.text_limit;
}

// Fills in the head's time. False if there was no room.
__attribute__((always_inline)) inline bool WriteWide(const Writer& writer, RecordHead& head,
                                                     const ResolvedName& name, uint64_t id,
                                                     Args args) {
  WideContent content{name, id, args};
  size_t room = content.Room();
  if (room > abi::kMaxRecordBytes || args.size() > abi::kMaxArgs) [[unlikely]] {
    CountShortened(writer.thread(), head.type, head.track, name.level);
    content.args = args.first(std::min<size_t>(args.size(), abi::kMaxArgs));
    content.text_limit = FittingTextLimit(content.NameBytes(), content.args);
    room = content.Room();
  }
  char* const record = writer.Reserve(room);
  head.ticks = Ticks();
  if (record == nullptr) return false;
  const uint32_t size = content.WriteTo(record, LevelTag(writer, name.level));
  new (record) RecordHead{head.type, head.track, head.depth, size, head.ticks};
  writer.Commit(size);
  return true;
}

bool WriteHead(const Writer& writer, RecordHead& head) {
  char* to = writer.Reserve(sizeof head);
  head.ticks = Ticks();
  if (to == nullptr) return false;
  memcpy(to, &head, sizeof head);
  writer.Commit(sizeof head);
  return true;
}

// Ends the scopes from `depth` up.
void EndFrom(const Writer& writer, Track track, uint32_t depth, Args args) {
  ThreadState& thread = writer.thread();
  const auto index = static_cast<size_t>(track);
  thread.depth[index] = depth;
  if (depth >= abi::kMaxDepth) return;
  RecordHead head{args.empty() ? RecordType::kEnd : RecordType::kWideEnd, track,
                  static_cast<uint16_t>(depth)};
  if (args.empty() ? WriteHead(writer, head) : WriteWide(writer, head, {}, 0, args)) return;
  RememberGap(thread, track, head.depth, head.ticks);
}

planetrace_handle NewRange(const Writer& writer) {
  const uint64_t count = ranges_started.fetch_add(1, std::memory_order_relaxed);
  return uint64_t{writer.thread().generation} << 40 | (count << 25 >> 25);
}

}  // namespace

planetrace_handle Begin(const Writer& writer, Track track, const Name& name, Args args) {
  if (!writer) {
    CountInterruptingEvent(abi::SourceOf(track), name.level);
    return 0;
  }
  ThreadState& thread = writer.thread();
  const uint32_t depth = std::min(thread.depth[static_cast<size_t>(track)]++, abi::kMaxDepth);
  const ResolvedName resolved = Resolve(writer, RecordType::kBegin, track, name);
  const bool is_short = resolved.id != 0 && args.empty();
  RecordHead head{is_short ? RecordType::kBegin : RecordType::kWideBegin, track,
                  static_cast<uint16_t>(depth),
                  is_short ? ShortValue(writer, resolved.id, name.level) : 0};
  if (depth == abi::kMaxDepth) [[unlikely]] {
    head.ticks = Ticks();
    CountDrop(writer.thread(), head.type, track, name.level, head.ticks);
  } else if (!(is_short ? WriteHead(writer, head) : WriteWide(writer, head, resolved, 0, args))) {
    CountDrop(writer.thread(), head.type, track, name.level, head.ticks);
  }
  return thread.tag | depth;
}

__attribute__((flatten)) planetrace_handle Begin(Track track, const Name& name, Args args) {
  return Begin(Writer(), track, name, args);
}

planetrace_handle BeginSiteSlowly(planetrace_site& site) {
  return Begin(Track::kScopes, Name::Cached(site.name, site.cache).AtLevel(site.level));
}

void End(Track track, planetrace_handle scope, Args args) {
  if (scope == 0) return;
  const Writer writer;
  if (!writer || scope >> kHandleGenerationShift != writer.thread().generation) return;
  const uint32_t open = writer.thread().depth[static_cast<size_t>(track)];
  const uint32_t depth = scope & kHandleDepthMask;
  if ((scope & ~kHandleDepthMask) == writer.thread().tag && depth < open) {
    EndFrom(writer, track, depth == abi::kMaxDepth ? open - 1 : depth, args);
  } else if (track == Track::kScopes) {
    writer.accounts().AddLossAt(
        Source::kScopes, Ticks(),
        "some scopes have the wrong length, because they ended after the scope around them, twice "
        "or on another thread: use ranges for work that does not nest");
  }
}

planetrace_handle ScopeToRange(Track track, planetrace_handle scope, planetrace_handle range) {
  const Writer writer;
  if (!writer || (scope & ~kHandleDepthMask) != writer.thread().tag) return 0;
  const uint32_t depth = scope & kHandleDepthMask;
  uint32_t& open = writer.thread().depth[static_cast<size_t>(track)];
  if (depth >= open) return 0;
  if (range == 0) range = NewRange(writer);
  RecordHead head{RecordType::kScopeToRange, track, static_cast<uint16_t>(depth)};
  const bool daemon_knows_it = writer.region().has_accounts();
  if (daemon_knows_it && depth < abi::kMaxDepth && WriteWide(writer, head, {}, range, {})) {
    open = depth;
    return range;
  }
  // Without that record the scope can only end here.
  writer.accounts().AddLossAt(abi::SourceOf(track), Ticks(),
                              daemon_knows_it
                                  ? "some overlapping scopes end early, because the buffer was full"
                                  : "some overlapping scopes end early, because the daemon is "
                                    "older than the job's agent: upgrade planetraced");
  EndFrom(writer, track, depth == abi::kMaxDepth ? open - 1 : depth, {});
  return 0;
}

void EndSlowly(Track track, planetrace_handle scope) { End(track, scope, {}); }

void Pop(Track track) {
  const Writer writer;
  if (!writer) return;
  const uint32_t open = writer.thread().depth[static_cast<size_t>(track)];
  if (open > 0) EndFrom(writer, track, open - 1, {});
}

void BeginUnrecorded(Track track) {
  const Writer writer;
  if (!writer) return;
  uint32_t& open = writer.thread().depth[static_cast<size_t>(track)];
  if (open > 0) ++open;
}

void ForgetOpenScopes(Track track) {
  const Writer writer;
  if (!writer) return;
  writer.thread().depth[static_cast<size_t>(track)] = 0;
  writer.thread().tracks_with_gaps &= ~(uint64_t{1} << static_cast<size_t>(track));
}

planetrace_handle StartRange(Track track, const Name& name, Args args) {
  const Writer writer;
  if (!writer) {
    CountInterruptingEvent(abi::SourceOf(track), name.level);
    return 0;
  }
  const planetrace_handle range = NewRange(writer);
  RecordHead head{RecordType::kRangeStart, track};
  if (WriteWide(writer, head, Resolve(writer, head.type, track, name), range, args)) return range;
  CountDrop(writer.thread(), head.type, track, name.level, head.ticks);
  return 0;
}

void EndRange(planetrace_handle range) {
  if (range == 0 || range >> 40 != active.generation.load(std::memory_order_relaxed)) return;
  if (!Emit(RecordType::kRangeEnd, Track::kScopes, {}, range)) [[unlikely]] {
    KeepLostEnd(RecordType::kRangeEnd, range, /*generation=*/range >> 40);
  }
}

bool EmitPast(const RecordHead& head, uint64_t id) {
  constexpr uint32_t kSize = WideContent::kFixedBytes;
  const Writer writer;
  char* const record = writer ? writer.Reserve(kSize) : nullptr;
  if (record == nullptr) return false;
  new (record) RecordHead{head.type, head.track, head.depth, kSize, head.ticks};
  new (record + sizeof head) abi::WideBody{.id = id};
  writer.Commit(kSize);
  return true;
}

bool Emit(RecordType type, Track track, const Name& name, uint64_t id, Args args, uint16_t depth) {
  const bool is_event = type == RecordType::kInstant || type == RecordType::kCounter ||
                        type == RecordType::kCollective;
  const Writer writer;
  if (!writer) {
    if (is_event) CountInterruptingEvent(SourceOfRecord(type, track), name.level);
    return false;
  }
  RecordHead head{type, track, depth};
  if (WriteWide(writer, head, Resolve(writer, type, track, name), id, args)) return true;
  if (is_event) CountDrop(writer.thread(), head.type, track, name.level, head.ticks);
  return false;
}

}  // namespace planetrace::agent
