#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "proto/base/file.h"

namespace planetrace {

// A large array of bytes, zero at first, with its recent pages in memory and the rest in a scratch
// file. Offsets wrap at `capacity`. What a full disk loses reads as zero.
class PagedFile {
 public:
  PagedFile(std::filesystem::path folder, uint64_t capacity, size_t memory_bytes);

  void Write(uint64_t offset, const void* data, size_t size);
  void Read(uint64_t offset, void* data, size_t size);

  uint64_t capacity() const { return capacity_; }

 private:
  static constexpr size_t kPageBytes = 16 << 10;
  static constexpr uint64_t kNoPage = ~uint64_t{0};
  struct Page {
    uint64_t number = kNoPage;
    uint64_t last_use = 0;
    bool is_dirty = false;
    std::string bytes;
  };

  Page& Load(uint64_t number);
  void Evict(Page& page);
  template <typename Visitor>
  void ForEachPiece(uint64_t offset, size_t size, Visitor&& visit);

  std::filesystem::path folder_;
  uint64_t capacity_;
  File file_;
  std::vector<Page> pages_;  // In sets of two, so that reading old pages spares the one written to.
  std::vector<bool> is_on_disk_;
  uint64_t uses_ = 0;
};

}  // namespace planetrace
