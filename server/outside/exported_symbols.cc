#include "server/outside/exported_symbols.h"

#include <elf.h>

#include <optional>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "server/outside/mapped_programs.h"

namespace planetrace {
namespace {

using stacks::ProcessMemory;

// Bounds on what a process's memory can make the daemon walk through. Real files stay far below.
constexpr size_t kMaxProgramHeaders = 256;
constexpr size_t kMaxDynamicEntries = 1024;
constexpr size_t kMaxHashChain = 1024;
constexpr size_t kMaxImages = 16;
constexpr size_t kMaxVariables = 4096;
constexpr size_t kMaxVariableBytes = 512;  // Those that name a rank or a job are short.

template <typename Plain>
std::optional<Plain> ReadElement(ProcessMemory memory, uintptr_t array, size_t index = 0) {
  Plain value;
  if (!memory.Read(array + index * sizeof value, &value, sizeof value)) return std::nullopt;
  return value;
}

class DynamicSymbols {
 public:
  DynamicSymbols(ProcessMemory memory, uintptr_t image) : memory_(memory) {
    if (const uintptr_t section = FindDynamicSection(image)) ReadDynamicSection(section, image);
  }

  uintptr_t Find(absl::string_view name) const {
    if (gnu_hash_ != 0) return FindByGnuHash(name);
    return sysv_hash_ != 0 ? FindBySysvHash(name) : 0;
  }

 private:
  uintptr_t FindDynamicSection(uintptr_t image) {
    const auto header = ReadElement<Elf64_Ehdr>(memory_, image);
    if (!header || memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 ||
        header->e_ident[EI_CLASS] != ELFCLASS64 || header->e_phnum > kMaxProgramHeaders) {
      return 0;
    }
    uintptr_t section = 0;
    for (size_t i = 0; i < header->e_phnum; ++i) {
      const auto segment = ReadElement<Elf64_Phdr>(memory_, image + header->e_phoff, i);
      if (!segment) return 0;
      if (segment->p_type == PT_LOAD && segment->p_offset == 0) bias_ = image - segment->p_vaddr;
      if (segment->p_type == PT_DYNAMIC) section = segment->p_vaddr;
    }
    return section == 0 ? 0 : section + bias_;
  }

  void ReadDynamicSection(uintptr_t section, uintptr_t image) {
    for (size_t i = 0; i < kMaxDynamicEntries; ++i) {
      const auto entry = ReadElement<Elf64_Dyn>(memory_, section, i);
      if (!entry || entry->d_tag == DT_NULL) return;
      // glibc's dynamic linker adds the bias to these in place, and musl's does not.
      const uintptr_t address = entry->d_un.d_ptr + (entry->d_un.d_ptr < image ? bias_ : 0);
      if (entry->d_tag == DT_SYMTAB) symbols_ = address;
      if (entry->d_tag == DT_STRTAB) names_ = address;
      if (entry->d_tag == DT_GNU_HASH) gnu_hash_ = address;
      if (entry->d_tag == DT_HASH) sysv_hash_ = address;
    }
  }

  uintptr_t AddressIfNamed(uint32_t index, absl::string_view name) const {
    const auto symbol = ReadElement<Elf64_Sym>(memory_, symbols_, index);
    std::string text(name.size() + 1, '\0');
    const bool is_it = symbol && symbol->st_shndx != SHN_UNDEF &&
                       memory_.Read(names_ + symbol->st_name, text.data(), text.size()) &&
                       text.back() == '\0' && absl::StartsWith(text, name);
    return is_it ? symbol->st_value + bias_ : 0;
  }

  uint32_t WordAt(uintptr_t array, size_t index) const {
    return ReadElement<uint32_t>(memory_, array, index).value_or(0);
  }

  // The table is a header, a Bloom filter, the buckets, and a hash for each symbol from
  // `first_symbol` on. A bucket's symbols are neighbours, and the last one's hash is odd.
  uintptr_t FindByGnuHash(absl::string_view name) const {
    struct Header {
      uint32_t buckets, first_symbol, bloom_words, bloom_shift;
    };
    const auto header = ReadElement<Header>(memory_, gnu_hash_);
    if (!header || header->buckets == 0) return 0;
    uint32_t hash = 5381;
    for (const unsigned char c : name) hash = hash * 33 + c;
    const uintptr_t buckets = gnu_hash_ + sizeof(Header) + header->bloom_words * sizeof(uint64_t);
    const uintptr_t hashes = buckets + header->buckets * sizeof(uint32_t);
    const uint32_t first = WordAt(buckets, hash % header->buckets);
    if (first == 0 || first < header->first_symbol) return 0;
    for (uint32_t index = first; index - first < kMaxHashChain; ++index) {
      const uint32_t stored = WordAt(hashes, index - header->first_symbol);
      const uintptr_t address = (stored | 1) == (hash | 1) ? AddressIfNamed(index, name) : 0;
      if (address != 0 || stored % 2 != 0) return address;
    }
    return 0;
  }

  // The table is two counts, the buckets, and for each symbol the next one in its bucket.
  uintptr_t FindBySysvHash(absl::string_view name) const {
    constexpr size_t kCounts = 2;
    const uint32_t buckets = WordAt(sysv_hash_, 0);
    if (buckets == 0) return 0;
    uint32_t hash = 0;
    for (const unsigned char c : name) {
      hash = (hash << 4) + c;
      hash = (hash ^ (hash >> 24 & 0xf0)) & 0x0fffffff;
    }
    uint32_t index = WordAt(sysv_hash_, kCounts + hash % buckets);
    for (size_t tries = 0; index != STN_UNDEF && tries < kMaxHashChain; ++tries) {
      if (const uintptr_t address = AddressIfNamed(index, name)) return address;
      index = WordAt(sysv_hash_, kCounts + buckets + index);
    }
    return 0;
  }

  const ProcessMemory memory_;
  uintptr_t bias_ = 0;  // From an address in the file to the same in the process.
  uintptr_t symbols_ = 0;
  uintptr_t names_ = 0;
  uintptr_t gnu_hash_ = 0;
  uintptr_t sysv_hash_ = 0;
};

}  // namespace

uintptr_t FindExportedSymbol(ProcessMemory memory, uintptr_t image, absl::string_view name) {
  return DynamicSymbols(memory, image).Find(name);
}

// The program comes first, since it may hold the copy of a library's variable that is in use.
void ExportedSymbols::ListImages() const {
  constexpr absl::string_view kSearched[] = {"python", "libpython", "libc.so", "libc-", "ld-musl"};
  std::error_code error;
  const std::string program = std::filesystem::read_symlink(process_.folder() / "exe", error);
  images_.clear();
  for (const MappedProgram& mapped : ReadMappedPrograms(process_.folder())) {
    const auto starts_name = [&](auto start) { return absl::StartsWith(mapped.name(), start); };
    if (mapped.path == program) {
      images_.insert(images_.begin(), mapped.address);
    } else if (absl::c_any_of(kSearched, starts_name)) {
      images_.push_back(mapped.address);
    }
  }
  images_.resize(std::min(images_.size(), kMaxImages));
  listed_ = absl::Now();
}

uintptr_t ExportedSymbols::AddressOf(const char* name) const {
  // A program may load libpython at any time.
  if (absl::AbsDuration(absl::Now() - listed_) > absl::Seconds(1)) ListImages();
  for (const uintptr_t image : images_) {
    if (const uintptr_t address = FindExportedSymbol(process_.memory(), image, name))
      return address;
  }
  return 0;
}

std::vector<std::string> ReadCurrentEnvironment(const OpenProcess& process) {
  const ProcessMemory memory = process.memory();
  const uintptr_t symbol = ExportedSymbols(process).AddressOf("environ");
  const uintptr_t array = ReadElement<uintptr_t>(memory, symbol).value_or(0);
  std::vector<std::string> variables;
  for (size_t i = 0; i < kMaxVariables; ++i) {
    const uintptr_t address = ReadElement<uintptr_t>(memory, array, i).value_or(0);
    if (address == 0) break;
    char text[kMaxVariableBytes];
    variables.emplace_back(text, strnlen(text, memory.ReadSome(address, text, sizeof text)));
  }
  return variables;
}

}  // namespace planetrace
