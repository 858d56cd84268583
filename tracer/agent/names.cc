#include "tracer/agent/names.h"

#include <sys/prctl.h>

#include <algorithm>
#include <cstdio>

#include "tracer/agent/events.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

class NameList {
 public:
  constexpr explicit NameList(abi::RecordType type) : type_(type) {}

  void Set(uint32_t id, std::string_view name) {
    Entry* entry = std::find_if(entries_, entries_ + kEntries, [id](const Entry& candidate) {
      return candidate.id.load(std::memory_order_relaxed) == id;
    });
    if (entry == entries_ + kEntries) entry = &entries_[added_++ % kEntries];
    if (!entry->busy.exchange(true)) {
      entry->id = id;
      entry->size = std::min(name.size(), sizeof entry->text);
      std::copy_n(name.data(), entry->size, entry->text);
      entry->busy = false;
    }
    if (Recording()) Write(id, name);
  }

  void WriteAll() {
    for (Entry& entry : entries_) {
      if (entry.id == 0 || entry.busy.exchange(true)) continue;
      Write(entry.id, {entry.text, entry.size});
      entry.busy = false;
    }
  }

 private:
  static constexpr uint32_t kEntries = 512;
  struct Entry {
    std::atomic<uint32_t> id{0};
    std::atomic<bool> busy{false};
    uint8_t size = 0;
    char text[122]{};
  };

  void Write(uint32_t id, std::string_view name) const {
    Emit(type_, Track::kScopes, Name::Copied(name), id, {}, 1);
  }

  abi::RecordType type_;
  std::atomic<uint32_t> added_{0};
  Entry entries_[kEntries];
};

constinit NameList thread_names(abi::RecordType::kThreadName);
constinit NameList stream_names(abi::RecordType::kStreamName);

void WriteKernelName(uint32_t thread_id, std::string_view name) {
  Emit(abi::RecordType::kThreadName, Track::kScopes, Name::Copied(name), thread_id);
}

}  // namespace

void NameThread(uint32_t thread_id, std::string_view name) { thread_names.Set(thread_id, name); }

void NameStream(uint32_t stream_id, std::string_view name) { stream_names.Set(stream_id, name); }

void WriteAllNames() {
  thread_names.WriteAll();
  stream_names.WriteAll();
  ForEachNumberedEntry("/proc/self/task", [](uint32_t thread_id) {
    char path[64];
    char name[32];
    snprintf(path, sizeof path, "/proc/self/task/%u/comm", thread_id);
    const size_t size = ReadSmallFile(path, name, sizeof name);
    if (size > 1) WriteKernelName(thread_id, {name, size - 1});
  });
}

void WriteOwnThreadName() {
  char name[17] = {};
  if (prctl(PR_GET_NAME, name) == 0) WriteKernelName(ThreadId(), name);
}

}  // namespace planetrace::agent
