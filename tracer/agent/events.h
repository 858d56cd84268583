// What a tracer calls to record host events. Test Recording() first. Safe in a signal handler.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>

#include "planetrace/planetrace.h"
#include "tracer/agent/notes.h"
#include "tracer/agent/writer.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

using abi::Track;
using Args = std::span<const planetrace_arg>;

// An event's name, how that gets to the daemon, and the event's level if it has one.
struct Name {
  // In each record.
  static Name Copied(std::string_view text) { return {text.data(), text.size()}; }
  // Through the name table, for one that repeats: costs a hash.
  static Name Interned(std::string_view text) { return {text.data(), text.size(), nullptr, true}; }
  // Likewise, but the id is remembered. `cache` starts as 0 and belongs to this text, which ends in
  // a NUL, and to this level. It holds the epoch above the `value` of a kBegin.
  static Name Cached(const char* text, uint64_t& cache) { return {text, 0, &cache}; }

  // For events of the tracing API. Others are in every capture that wants their source.
  Name AtLevel(int event_level) const {
    return {text, size, cache, interned,
            static_cast<uint16_t>(std::clamp(event_level, 1, abi::kMaxLevel))};
  }

  const char* text = "";
  size_t size = 0;
  uint64_t* cache = nullptr;
  bool interned = false;
  uint16_t level = 0;
};

inline bool IsCachedIn(uint32_t epoch, uint64_t cached) { return cached >> 32 == epoch; }

// A handle is 8 bits that are the caller's, the thread's tag, and 16 bits of depth.
inline constexpr uint64_t kHandleDepthMask = 0xffff;
inline constexpr int kHandleGenerationShift = 32;

planetrace_handle Begin(Track track, const Name& name, Args args = {});
// For a caller that must know the writer's epoch before it can give the name.
planetrace_handle Begin(const Writer& writer, Track track, const Name& name, Args args = {});
// Also ends any scope inside it that was left open. A handle of an earlier buffer is passed over.
void End(Track track, planetrace_handle scope, Args args);
// Ends the innermost scope, if it began in this buffer.
void Pop(Track track);
// For a scope that begins while nothing is recorded and will end with Pop: keeps that Pop from
// ending a recorded scope around it.
void BeginUnrecorded(Track track);
// Starts the calling thread's track from depth 0 again, for a tracer that has started again.
void ForgetOpenScopes(Track track);

planetrace_handle StartRange(Track track, const Name& name, Args args = {});
void EndRange(planetrace_handle range);
// Lets the thread's innermost scope go on as a range, so that the one around it can end first.
// Returns the range's handle, which is `range` if that is given.
planetrace_handle ScopeToRange(Track track, planetrace_handle scope, planetrace_handle range = 0);
// A range handle that StartRange never gives, for a caller that must know it in advance. `number`
// tells it from the others of that scope's thread.
inline planetrace_handle RangeHandleFor(planetrace_handle scope, uint32_t number) {
  const uint64_t writer = scope >> 16 & 0x7fff;
  return scope >> kHandleGenerationShift << 40 | uint64_t{1} << 39 | writer << 24 |
         number << 8 >> 8;
}

// Any wide record that stands alone. Instants, counters and collectives count as events.
// Returns false if it could not be written.
bool Emit(abi::RecordType type, Track track, const Name& name, uint64_t id = 0, Args args = {},
          uint16_t depth = 0);

// Writes a record that has only an id, with the time that `head` has. False if there was no room.
bool EmitPast(const abi::RecordHead& head, uint64_t id);

// The rest does the same as Begin and End, in the fewest instructions when all goes well.

planetrace_handle BeginSiteSlowly(planetrace_site& site);
void EndSlowly(Track track, planetrace_handle scope);

inline bool CanWriteShort(const ThreadState& thread, uint32_t depth) {
  return thread.capacity - thread.used >= sizeof(abi::RecordHead) && depth < abi::kMaxDepth &&
         !active.uses_monotonic_clock.load(std::memory_order_relaxed);
}

inline void WriteShort(ThreadState& thread, abi::RecordType type, Track track, uint32_t depth,
                       uint64_t value) {
  auto* words = reinterpret_cast<uint64_t*>(thread.data + thread.used);
  words[0] = static_cast<uint64_t>(type) | static_cast<uint64_t>(track) << 8 |
             uint64_t{depth} << 16 | value << 32;
  words[1] = abi::ReadCounter();
  Writer::Publish(thread, sizeof(abi::RecordHead));
}

inline planetrace_handle BeginSite(planetrace_site& site) {
  constexpr Track kTrack = Track::kScopes;
  if (ThreadState* thread = Writer::TryEnter(); thread != nullptr) [[likely]] {
    const uint64_t cached = std::atomic_ref(site.cache).load(std::memory_order_acquire);
    const uint32_t depth = thread->depth[static_cast<size_t>(kTrack)];
    if (IsCachedIn(thread->epoch.load(std::memory_order_relaxed), cached) &&
        CanWriteShort(*thread, depth)) [[likely]] {
      thread->depth[static_cast<size_t>(kTrack)] = depth + 1;
      const planetrace_handle scope = thread->tag | depth;
      WriteShort(*thread, abi::RecordType::kBegin, kTrack, depth, cached);
      Writer::Leave(*thread);
      return scope;
    }
    Writer::Leave(*thread);
  }
  return BeginSiteSlowly(site);
}

inline bool TryEndInnermost(ThreadState& thread, Track track) {
  const uint32_t depth = thread.depth[static_cast<size_t>(track)] - 1;
  if (!CanWriteShort(thread, depth)) return false;
  thread.depth[static_cast<size_t>(track)] = depth;
  WriteShort(thread, abi::RecordType::kEnd, track, depth, 0);
  return true;
}

inline void End(Track track, planetrace_handle scope) {
  if (ThreadState* thread = Writer::TryEnter(); thread != nullptr) [[likely]] {
    const bool ended = scope + 1 == thread->tag + thread->depth[static_cast<size_t>(track)] &&
                       TryEndInnermost(*thread, track);
    Writer::Leave(*thread);
    if (ended) [[likely]] {
      return;
    }
  }
  EndSlowly(track, scope);
}

inline void PopQuickly(Track track) {
  if (ThreadState* thread = Writer::TryEnter(); thread != nullptr) [[likely]] {
    const bool ended = TryEndInnermost(*thread, track);
    Writer::Leave(*thread);
    if (ended) [[likely]] {
      return;
    }
  }
  Pop(track);
}

inline planetrace_arg IntArg(const char* key, int64_t value) {
  return {key, PLANETRACE_ARG_INT, 0, {.as_int = value}};
}
inline planetrace_arg UintArg(const char* key, uint64_t value) {
  return {key, PLANETRACE_ARG_UINT, 0, {.as_uint = value}};
}
inline planetrace_arg TextArg(const char* key, std::string_view text) {
  return {key, PLANETRACE_ARG_TEXT, static_cast<uint32_t>(text.size()), {.as_text = text.data()}};
}

}  // namespace planetrace::agent

#pragma GCC visibility pop
