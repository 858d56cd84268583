#pragma once

#include <elf.h>
#include <sys/stat.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/base/file.h"

namespace planetrace {

#ifdef __aarch64__
inline constexpr uint16_t kOwnElfMachine = EM_AARCH64;
#else
inline constexpr uint16_t kOwnElfMachine = EM_X86_64;
#endif

// An ELF file of this architecture, whose content may be anything. It is read piece by piece and
// never mapped, since its owner could truncate it and so end the daemon with SIGBUS.
class ElfFile {
 public:
  // Empty unless it is a regular file with sound headers. `header` is abi::Mapping's.
  static std::optional<ElfFile> Open(UniqueFd fd, uint64_t header);

  const struct stat& status() const { return status_; }
  bool HasBeenWrittenTo() const;

  // These give fewer bytes, or none, where the file or the segment ends.
  std::string ReadAt(uint64_t offset, size_t size) const;
  std::string ReadAtAddress(uint64_t address, size_t size) const;
  // Addresses are those that the file was linked for.
  std::optional<uint64_t> AddressOfCodeAt(uint64_t offset) const;

  // The first of that type, or null.
  const Elf64_Phdr* FindSegment(uint32_t type) const;
  std::vector<Elf64_Shdr> ReadSections() const;

  template <typename Plain>
  std::vector<Plain> ReadArray(uint64_t offset, size_t count) const {
    std::vector<Plain> items(count);
    items.resize(Read(offset, items.data(), count * sizeof(Plain)) / sizeof(Plain));
    return items;
  }

 private:
  ElfFile() = default;
  size_t Read(uint64_t offset, void* to, size_t size) const;

  UniqueFd fd_;
  struct stat status_ {};
  Elf64_Ehdr header_{};
  std::vector<Elf64_Phdr> segments_;
};

}  // namespace planetrace
