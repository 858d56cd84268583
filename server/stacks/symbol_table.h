#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/stacks/elf_file.h"

namespace planetrace {

// The functions of one of a file's symbol tables, by address. Their names stay in the file: those
// of libtorch_cpu.so take 77 MB, and a capture needs a few hundred.
class SymbolTable {
 public:
  struct Symbol {
    uint64_t start;
    std::string name;
  };

  // `type` is SHT_SYMTAB or SHT_DYNSYM. It is empty if the file has no such table, or if all tables
  // together, or those of `user`, would take too much memory.
  SymbolTable(const ElfFile& file, uint32_t type, uid_t user);
  SymbolTable(const SymbolTable&) = delete;
  SymbolTable& operator=(const SymbolTable&) = delete;
  ~SymbolTable();

  // The function that holds `address`, which is never merely the nearest. Assembly often gives its
  // symbols no size: such a one counts only if it is at `function_start`, where that is known.
  std::optional<Symbol> At(uint64_t address, std::optional<uint64_t> function_start) const;
  // It searches all the names.
  std::optional<uint64_t> AddressOf(absl::string_view name) const;

 private:
  struct Entry {
    uint32_t start;
    uint32_t size;
    uint32_t name;  // An offset in `names_`.
  };

  std::string NameOf(const Entry& entry) const;

  const ElfFile& file_;
  const uid_t user_;
  Elf64_Shdr names_{};
  std::vector<Entry> entries_;
  int64_t charged_ = 0;  // Against those limits.
};

}  // namespace planetrace
