// The daemon's side of a buffer, as plain as it can be, for tests of the agent's side.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "tracer/abi/records.h"
#include "tracer/abi/shared_memory.h"
#include "tracer/agent/writer.h"

namespace planetrace::agent {

class TestBuffer {
 public:
  struct Record {
    abi::RecordHead head;
    uint64_t id = 0;
    uint32_t name_id = 0;
    int level = 0;
    std::string name;
  };

  explicit TestBuffer(uint32_t bytes = abi::kMinBufferBytes)
      : layout_(bytes), read_bytes_(layout_.chunks) {
    static std::once_flag once;
    std::call_once(once, InitializeWriters);
    if (ftruncate(fd_, static_cast<off_t>(MappedBytes())) != 0) abort();
    memory_ = static_cast<char*>(
        mmap(nullptr, MappedBytes(), PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0));
    header().free_chunks = static_cast<int32_t>(layout_.chunks);
  }
  TestBuffer(const TestBuffer&) = delete;
  TestBuffer& operator=(const TestBuffer&) = delete;
  ~TestBuffer() {
    munmap(memory_, MappedBytes());
    close(fd_);
  }

  int fd() const { return fd_; }
  const abi::Layout& layout() const { return layout_; }
  char* names() const { return memory_ + layout_.names_at; }
  abi::Header& header() const { return *reinterpret_cast<abi::Header*>(memory_); }
  abi::Header& account(uint64_t number) const {
    return reinterpret_cast<abi::Header*>(memory_ + layout_.total_bytes)[number];
  }

  std::vector<std::string> NotesOf(uint64_t number) const {
    std::vector<std::string> notes;
    for (const abi::Note& note : account(number).notes) {
      if (note.kind != abi::NoteKind::kUnwritten) notes.emplace_back(note.text);
    }
    return notes;
  }

  // All that has been written since the last call, with each writer's records in order.
  std::vector<Record> Drain() {
    std::map<std::pair<uint32_t, uint32_t>, uint32_t> in_order;
    abi::ChunkHeader* chunks = abi::Layout::ChunkHeadersOf(&header());
    for (uint32_t i = 0; i < layout_.chunks; ++i) {
      if (chunks[i].state >= abi::ChunkState::kWriting) {
        in_order[{chunks[i].writer, chunks[i].sequence}] = i;
      }
    }
    std::vector<Record> records;
    for (const auto& [place, i] : in_order) {
      const bool is_sealed = chunks[i].state >= abi::ChunkState::kSealed;
      for (const uint32_t length = chunks[i].length; read_bytes_[i] < length;) {
        records.push_back(Read(memory_ + layout_.ChunkAt(i) + read_bytes_[i]));
        const abi::RecordHead& head = records.back().head;
        read_bytes_[i] += abi::IsShort(head.type) ? sizeof head : head.value;
      }
      if (!is_sealed) continue;
      chunks[i].length = read_bytes_[i] = 0;
      chunks[i].state = abi::ChunkState::kFree;
      ++header().free_chunks;
    }
    return records;
  }

 private:
  size_t MappedBytes() const {
    return layout_.total_bytes + abi::kMaxAccounts * sizeof(abi::Header);
  }

  Record Read(const char* at) const {
    Record record{*reinterpret_cast<const abi::RecordHead*>(at)};
    if (record.head.type == abi::RecordType::kBegin) {
      record.name_id = record.head.value & abi::kNameIdMask;
      record.level = static_cast<int>(record.head.value >> abi::kShortLevelShift);
    } else if (!abi::IsShort(record.head.type)) {
      const auto* body = reinterpret_cast<const abi::WideBody*>(at + sizeof record.head);
      record.id = body->id;
      record.level = body->name_is_id >> abi::kWideLevelShift;
      if ((body->name_is_id & 1) != 0) {
        record.name_id = body->name;
      } else {
        record.name.assign(reinterpret_cast<const char*>(body + 1), body->name);
      }
    }
    if (record.name_id != 0) {
      const char* entry = names() + size_t{record.name_id} * abi::kNameAlignment;
      uint32_t size = 0;
      memcpy(&size, entry, sizeof size);
      record.name.assign(entry + sizeof size, std::min<size_t>(size, 256));
    }
    return record;
  }

  const abi::Layout layout_;
  const int fd_ = memfd_create("test buffer", MFD_CLOEXEC);
  char* memory_;
  std::vector<uint32_t> read_bytes_;  // Of each chunk.
};

}  // namespace planetrace::agent
