#include "tracer/agent/events.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <new>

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
  std::string_view text;
};

std::string_view Shortened(const Region& region, std::string_view text) {
  if (text.size() <= abi::kMaxNameBytes) return text;
  region.Count(abi::Tally::kShortenedTexts, 1);
  return {text.data(), abi::kMaxNameBytes};
}

inline ResolvedName Resolve(Region& region, const Name& name) {
  if (name.cache == nullptr) {
    const std::string_view text = Shortened(region, {name.text, name.size});
    return {name.interned ? region.InternName(text) : 0, text};
  }
  const std::atomic_ref cache(*name.cache);
  const uint64_t cached = cache.load(std::memory_order_acquire);
  if (cached >> 32 == region.generation()) return {static_cast<uint32_t>(cached)};
  const std::string_view text = Shortened(region, name.text == nullptr ? "" : name.text);
  const uint32_t id = region.InternName(text);
  if (id != 0) cache.store(uint64_t{region.generation()} << 32 | id, std::memory_order_release);
  return {id, text};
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
  uint32_t WriteTo(char* record) const {
    const auto name_bytes = static_cast<uint32_t>(NameBytes());
    new (record + sizeof(RecordHead)) abi::WideBody{
        id, name.id != 0 ? name.id : name_bytes, name.id != 0, static_cast<uint16_t>(args.size())};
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

__attribute__((noinline)) WideContent Fitted(const Region& region, WideContent content) {
  region.Count(abi::Tally::kShortenedTexts, 1);
  content.args = content.args.first(std::min<size_t>(content.args.size(), abi::kMaxArgs));
  while (content.Room() > abi::kMaxRecordBytes) {
    content.text_limit = std::max(content.text_limit / 2, kShortTextBytes);
  }
  return content;
}

// Fills in the head's time. False if there was no room.
__attribute__((always_inline)) inline bool WriteWide(const Writer& writer, RecordHead& head,
                                                     const ResolvedName& name, uint64_t id,
                                                     Args args) {
  WideContent content{name, id, args};
  size_t room = content.Room();
  if (room > abi::kMaxRecordBytes || args.size() > abi::kMaxArgs) [[unlikely]] {
    content = Fitted(writer.region(), content);
    room = content.Room();
  }
  char* const record = writer.Reserve(room);
  head.ticks = Ticks();
  if (record == nullptr) return false;
  const uint32_t size = content.WriteTo(record);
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
  const uint64_t bit = uint64_t{1} << index;
  if ((thread.tracks_with_gaps & bit) == 0 || depth < thread.gaps[index].depth) {
    thread.gaps[index] = {RecordType::kGap, track, head.depth, 0, head.ticks};
  }
  thread.tracks_with_gaps |= bit;
}

planetrace_handle NewRange(const Writer& writer) {
  const uint64_t count = ranges_started.fetch_add(1, std::memory_order_relaxed);
  return uint64_t{writer.thread().generation} << 40 | (count << 25 >> 25);
}

void AddNote(abi::NoteKind kind, const char* format, va_list values) {
  char text[sizeof(abi::Note::text)];
  vsnprintf(text, sizeof text, format, values);
  if (const Writer writer(Writer::Purpose::kOther); writer) writer.region().AddNote(kind, text);
}

}  // namespace

__attribute__((flatten)) planetrace_handle Begin(Track track, const Name& name, Args args) {
  const Writer writer;
  if (!writer) return 0;
  ThreadState& thread = writer.thread();
  const uint32_t depth = std::min(thread.depth[static_cast<size_t>(track)]++, abi::kMaxDepth);
  const ResolvedName resolved = Resolve(writer.region(), name);
  const bool is_short = resolved.id != 0 && args.empty();
  RecordHead head{is_short ? RecordType::kBegin : RecordType::kWideBegin, track,
                  static_cast<uint16_t>(depth), resolved.id};
  if (depth == abi::kMaxDepth) [[unlikely]] {
    writer.region().CountDropAt(Ticks());
  } else if (!(is_short ? WriteHead(writer, head) : WriteWide(writer, head, resolved, 0, args))) {
    writer.region().CountDropAt(head.ticks);
  }
  return thread.tag | depth;
}

planetrace_handle BeginCachedSlowly(Track track, const char* text, uint64_t& cache) {
  return Begin(track, Name::Cached(text, cache));
}

void End(Track track, planetrace_handle scope, Args args) {
  if (scope == 0) return;
  const Writer writer(Writer::Purpose::kOther);
  if (!writer || scope >> kHandleGenerationShift != writer.thread().generation) return;
  const uint32_t open = writer.thread().depth[static_cast<size_t>(track)];
  const uint32_t depth = scope & kHandleDepthMask;
  if ((scope & ~kHandleDepthMask) == writer.thread().tag && depth < open) {
    EndFrom(writer, track, depth == abi::kMaxDepth ? open - 1 : depth, args);
  } else if (track == Track::kScopes) {
    writer.region().AddNote(
        abi::NoteKind::kLoss,
        "some scopes have the wrong length, because they ended after the scope around them, twice "
        "or on another thread: use ranges for work that does not nest");
  }
}

planetrace_handle ScopeToRange(Track track, planetrace_handle scope, planetrace_handle range) {
  const Writer writer(Writer::Purpose::kOther);
  if (!writer || (scope & ~kHandleDepthMask) != writer.thread().tag) return 0;
  const uint32_t depth = scope & kHandleDepthMask;
  uint32_t& open = writer.thread().depth[static_cast<size_t>(track)];
  if (depth >= open) return 0;
  if (range == 0) range = NewRange(writer);
  RecordHead head{RecordType::kScopeToRange, track, static_cast<uint16_t>(depth)};
  if (depth < abi::kMaxDepth && WriteWide(writer, head, {}, range, {})) {
    open = depth;
    return range;
  }
  // Without that record the scope can only end here.
  writer.region().AddNote(abi::NoteKind::kLoss,
                          "some overlapping scopes end early, because the buffer was full");
  EndFrom(writer, track, depth == abi::kMaxDepth ? open - 1 : depth, {});
  return 0;
}

void EndSlowly(Track track, planetrace_handle scope) { End(track, scope, {}); }

void Pop(Track track) {
  const Writer writer(Writer::Purpose::kOther);
  if (!writer) return;
  const uint32_t open = writer.thread().depth[static_cast<size_t>(track)];
  if (open > 0) EndFrom(writer, track, open - 1, {});
}

planetrace_handle StartRange(const Name& name, Args args) {
  const Writer writer;
  if (!writer) return 0;
  const planetrace_handle range = NewRange(writer);
  RecordHead head{RecordType::kRangeStart};
  if (WriteWide(writer, head, Resolve(writer.region(), name), range, args)) return range;
  writer.region().CountDropAt(head.ticks);
  return 0;
}

void EndRange(planetrace_handle range) {
  if (range == 0 || range >> 40 != active.generation.load(std::memory_order_relaxed)) return;
  Emit(RecordType::kRangeEnd, Track::kScopes, {}, range);
}

void Emit(RecordType type, Track track, const Name& name, uint64_t id, Args args, uint16_t depth) {
  const bool is_event = type == RecordType::kInstant || type == RecordType::kCounter ||
                        type == RecordType::kCollective;
  const Writer writer(is_event ? Writer::Purpose::kEvent : Writer::Purpose::kOther);
  if (!writer) return;
  RecordHead head{type, track, depth};
  if (!WriteWide(writer, head, Resolve(writer.region(), name), id, args) && is_event) {
    writer.region().CountDropAt(head.ticks);
  }
}

void ReportLoss(const char* format, ...) {
  va_list values;
  va_start(values, format);
  AddNote(abi::NoteKind::kLoss, format, values);
  va_end(values);
}

void Remark(const char* format, ...) {
  va_list values;
  va_start(values, format);
  AddNote(abi::NoteKind::kRemark, format, values);
  va_end(values);
}

}  // namespace planetrace::agent
