// Begin and End with arguments, for a tracer that writes millions of them with the same few keys.
// They write the same records as those of events.h. But they are inlined where the keys are
// constants, so that an argument takes a few stores. They do nothing and return 0 or false where
// anything is out of the ordinary, such as a full chunk: the caller then uses events.h.
#pragma once

#include <new>

#include "tracer/agent/events.h"

namespace planetrace::agent {

// An argument whose key is a literal, or null for a flow's.
__attribute__((always_inline)) inline size_t BytesOfArg(const planetrace_arg& arg) {
  return sizeof(abi::ArgHead) + abi::Padded((arg.key ? strlen(arg.key) : 0) + arg.text_size);
}

__attribute__((always_inline)) inline char* AppendArg(const planetrace_arg& arg, char* to) {
  const size_t key_size = arg.key ? strlen(arg.key) : 0;
  const bool is_text = arg.type == PLANETRACE_ARG_TEXT;
  new (to) abi::ArgHead{static_cast<abi::ArgType>(arg.type), static_cast<uint16_t>(key_size),
                        arg.text_size, is_text ? 0 : arg.value.as_uint};
  if (key_size != 0) memcpy(to + sizeof(abi::ArgHead), arg.key, key_size);
  if (is_text) memcpy(to + sizeof(abi::ArgHead) + key_size, arg.value.as_text, arg.text_size);
  return to + BytesOfArg(arg);
}

// `name_id` is 0 for an end.
template <typename... Arg>
__attribute__((always_inline)) inline bool TryWriteWide(ThreadState& thread, abi::RecordType type,
                                                        Track track, uint32_t depth,
                                                        uint32_t name_id, const Arg&... args) {
  constexpr size_t kFixedBytes = sizeof(abi::RecordHead) + sizeof(abi::WideBody);
  constexpr size_t kCacheLineBytes = 64;
  const size_t size = (kFixedBytes + ... + BytesOfArg(args));
  if (size > thread.capacity - thread.used || depth >= abi::kMaxDepth) return false;
  char* const record = thread.data + thread.used;
  // The job's next atomic instruction waits for these stores, so the next record's must not miss.
  __builtin_prefetch(record + 3 * kCacheLineBytes, /*rw=*/1);
  __builtin_prefetch(record + 4 * kCacheLineBytes, /*rw=*/1);
  new (record + sizeof(abi::RecordHead)) abi::WideBody{0, name_id, name_id != 0, sizeof...(args)};
  char* to = record + kFixedBytes;
  ((to = AppendArg(args, to)), ...);
  new (record) abi::RecordHead{type, track, static_cast<uint16_t>(depth),
                               static_cast<uint32_t>(size), Ticks()};
  Writer::Publish(thread, size);
  return true;
}

// The name is interned. The arguments together must be far smaller than abi::kMaxRecordBytes.
template <typename... Arg>
__attribute__((always_inline)) inline planetrace_handle TryBegin(Track track, std::string_view name,
                                                                 const Arg&... args) {
  ThreadState* const thread = name.size() <= abi::kMaxNameBytes ? Writer::TryEnter() : nullptr;
  if (thread == nullptr) return 0;
  Region& region = *thread->region;
  const uint32_t id =
      region.names().Intern(region.PeriodOf(thread->epoch.load(std::memory_order_relaxed)), name);
  const uint32_t depth = thread->depth[static_cast<size_t>(track)];
  bool has_begun = id != 0;
  if constexpr (sizeof...(args) == 0) {
    has_begun = has_begun && CanWriteShort(*thread, depth);
    if (has_begun) WriteShort(*thread, abi::RecordType::kBegin, track, depth, id);
  } else {
    has_begun =
        has_begun && TryWriteWide(*thread, abi::RecordType::kWideBegin, track, depth, id, args...);
  }
  thread->depth[static_cast<size_t>(track)] = depth + has_begun;
  const planetrace_handle scope = has_begun ? thread->tag | depth : 0;
  Writer::Leave(*thread);
  return scope;
}

// For the thread's innermost scope.
__attribute__((always_inline)) inline bool TryEnd(Track track, planetrace_handle scope,
                                                  const planetrace_arg& arg) {
  ThreadState* const thread = Writer::TryEnter();
  if (thread == nullptr) return false;
  uint32_t& open = thread->depth[static_cast<size_t>(track)];
  const bool has_ended = scope + 1 == thread->tag + open &&
                         TryWriteWide(*thread, abi::RecordType::kWideEnd, track, open - 1, 0, arg);
  open -= has_ended;
  Writer::Leave(*thread);
  return has_ended;
}

}  // namespace planetrace::agent
