#include "server/stacks/elf_file.h"

#include <algorithm>
#include <cstring>

#include "tracer/abi/native_stack.h"

namespace planetrace {

std::optional<ElfFile> ElfFile::Open(UniqueFd fd, uint64_t header) {
  constexpr size_t kMostSegments = 128;
  ElfFile file;
  file.fd_ = std::move(fd);
  // Files in /proc and /sys pass for regular, but are no longer than a page.
  if (fstat(file.fd_.get(), &file.status_) != 0 || !S_ISREG(file.status_.st_mode) ||
      file.status_.st_size < static_cast<off_t>(sizeof file.header_)) {
    return std::nullopt;
  }
  static_assert(sizeof file.header_ == abi::kElfHeaderBytes);
  const std::string bytes = file.ReadAt(0, sizeof file.header_);
  if (bytes.size() != sizeof file.header_ || abi::Fingerprint(bytes) != header) return std::nullopt;
  memcpy(&file.header_, bytes.data(), bytes.size());
  const Elf64_Ehdr& elf = file.header_;
  if (!bytes.starts_with(ELFMAG) || elf.e_ident[EI_CLASS] != ELFCLASS64 ||
      elf.e_machine != kOwnElfMachine || elf.e_phentsize != sizeof(Elf64_Phdr) ||
      elf.e_phnum > kMostSegments) {
    return std::nullopt;
  }
  file.segments_ = file.ReadArray<Elf64_Phdr>(elf.e_phoff, elf.e_phnum);
  return file;
}

bool ElfFile::HasBeenWrittenTo() const {
  struct stat now {};
  return fstat(fd_.get(), &now) != 0 || now.st_size != status_.st_size ||
         now.st_mtim.tv_sec != status_.st_mtim.tv_sec ||
         now.st_mtim.tv_nsec != status_.st_mtim.tv_nsec;
}

size_t ElfFile::Read(uint64_t offset, void* to, size_t size) const {
  return std::max<ssize_t>(pread(fd_.get(), to, size, static_cast<off_t>(offset)), 0);
}

std::string ElfFile::ReadAt(uint64_t offset, size_t size) const {
  std::string bytes(size, '\0');
  bytes.resize(Read(offset, bytes.data(), size));
  return bytes;
}

std::string ElfFile::ReadAtAddress(uint64_t address, size_t size) const {
  for (const Elf64_Phdr& segment : segments_) {
    const uint64_t into = address - segment.p_vaddr;
    if (segment.p_type == PT_LOAD && into < segment.p_filesz) {
      return ReadAt(segment.p_offset + into, std::min<uint64_t>(size, segment.p_filesz - into));
    }
  }
  return "";
}

std::optional<uint64_t> ElfFile::AddressOfCodeAt(uint64_t offset) const {
  for (const Elf64_Phdr& segment : segments_) {
    const uint64_t into = offset - segment.p_offset;
    if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0 && into < segment.p_filesz) {
      return segment.p_vaddr + into;
    }
  }
  return std::nullopt;
}

const Elf64_Phdr* ElfFile::FindSegment(uint32_t type) const {
  const auto found = std::ranges::find(segments_, type, &Elf64_Phdr::p_type);
  return found == segments_.end() ? nullptr : &*found;
}

std::vector<Elf64_Shdr> ElfFile::ReadSections() const {
  if (header_.e_shentsize != sizeof(Elf64_Shdr)) return {};
  return ReadArray<Elf64_Shdr>(header_.e_shoff, header_.e_shnum);
}

}  // namespace planetrace
