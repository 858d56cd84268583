#include "tracer/sampler/loaded_symbols.h"

#include <sys/auxv.h>

#include <cstring>
#include <span>
#include <string_view>

namespace planetrace::agent {
namespace {

// A library may be unloaded while it is read, so no list is trusted to end.
constexpr int kMostLinkerEntries = 1 << 13;

// The linker leaves its address in the program's dynamic section. Null if it has not.
const r_debug* FindLinkerState() {
  const std::span headers(reinterpret_cast<const Elf64_Phdr*>(getauxval(AT_PHDR)),
                          getauxval(AT_PHNUM));
  uintptr_t base = 0;
  for (const Elf64_Phdr& header : headers) {
    if (header.p_type == PT_PHDR) base = getauxval(AT_PHDR) - header.p_vaddr;
    if (header.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(base + header.p_vaddr);
         entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_DEBUG) return reinterpret_cast<const r_debug*>(entry->d_un.d_ptr);
    }
  }
  return nullptr;
}

struct SymbolTables {
  uintptr_t hashes = 0;
  uintptr_t symbols = 0;
  uintptr_t names = 0;
};

SymbolTables ReadSymbolTables(const stacks::ProcessMemory& memory, const link_map& object) {
  SymbolTables tables;
  Elf64_Dyn entries[256];
  const size_t bytes =
      memory.ReadSome(reinterpret_cast<uintptr_t>(object.l_ld), entries, sizeof entries);
  for (const Elf64_Dyn& entry : std::span(entries, bytes / sizeof entries[0])) {
    // glibc adds the object's address to these, unless the section is read-only.
    const uintptr_t address =
        entry.d_un.d_ptr + (entry.d_un.d_ptr < object.l_addr ? object.l_addr : 0);
    if (entry.d_tag == DT_NULL) break;
    if (entry.d_tag == DT_GNU_HASH) tables.hashes = address;
    if (entry.d_tag == DT_SYMTAB) tables.symbols = address;
    if (entry.d_tag == DT_STRTAB) tables.names = address;
  }
  return tables;
}

uint32_t GnuHashOf(std::string_view name) {
  uint32_t hash = 5381;
  for (const char c : name) hash = hash * 33 + static_cast<uint8_t>(c);
  return hash;
}

}  // namespace

template <typename Visitor>
uintptr_t LoadedSymbols::FindInObjects(Visitor&& visit) const {
  const r_debug* const linker = FindLinkerState();
  link_map object{.l_next = linker == nullptr ? nullptr : linker->r_map};
  for (int count = 0; count < kMostLinkerEntries && object.l_next != nullptr; ++count) {
    if (!memory_.Read(reinterpret_cast<uintptr_t>(object.l_next), &object, sizeof object)) break;
    if (const uintptr_t address = visit(object); address != 0) return address;
  }
  return 0;
}

// A GNU hash table is a head, a Bloom filter, buckets that each give their first symbol, and then a
// hash for each symbol, whose lowest bit marks the last of its bucket.
uintptr_t LoadedSymbols::FindIn(const link_map& object, const char* name) const {
  struct {
    uint32_t buckets, first_symbol, filter_words, filter_shift;
  } head{};
  const SymbolTables tables = ReadSymbolTables(memory_, object);
  if (!memory_.Read(tables.hashes, &head, sizeof head) || head.buckets == 0) return 0;
  const uintptr_t buckets = tables.hashes + sizeof head + head.filter_words * sizeof(uint64_t);
  const uintptr_t hashes = buckets + head.buckets * sizeof(uint32_t);

  const uint32_t wanted = GnuHashOf(name);
  uint32_t index = 0;
  memory_.Read(buckets + wanted % head.buckets * sizeof index, &index, sizeof index);
  if (index == 0 || index < head.first_symbol) return 0;
  uint32_t hash = 0;
  for (int count = 0; count < kMostLinkerEntries && (hash & 1) == 0; ++count, ++index) {
    if (!memory_.Read(hashes + (index - head.first_symbol) * sizeof hash, &hash, sizeof hash))
      break;
    Elf64_Sym symbol{};
    char found[128];
    const size_t size = strlen(name) + 1;
    if ((hash | 1) == (wanted | 1) && size <= sizeof found &&
        memory_.Read(tables.symbols + index * sizeof symbol, &symbol, sizeof symbol) &&
        symbol.st_shndx != SHN_UNDEF && memory_.Read(tables.names + symbol.st_name, found, size) &&
        memcmp(found, name, size) == 0) {
      return object.l_addr + symbol.st_value;
    }
  }
  return 0;
}

uintptr_t LoadedSymbols::AddressOf(const char* name) const {
  const auto find = [this](const char* wanted) {
    return FindInObjects([&](const link_map& object) { return FindIn(object, wanted); });
  };
  if (has_python_) return find(name);

  // A program with no Python is asked again and again, and is searched only when it has changed.
  uintptr_t objects = 0;
  FindInObjects([&](const link_map& object) {
    objects = objects * 31 + reinterpret_cast<uintptr_t>(object.l_ld);
    return uintptr_t{0};
  });
  if (objects == objects_without_python_) return 0;
  objects_without_python_ = objects;
  has_python_ = find("Py_GetVersion") != 0;
  return has_python_ ? find(name) : 0;
}

}  // namespace planetrace::agent
