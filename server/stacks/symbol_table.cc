#include "server/stacks/symbol_table.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/stacks/user_counts.h"

namespace planetrace {
namespace {

// At 12 bytes each. libtorch_cpu.so has half a million.
constexpr size_t kMostSymbolsOfFile = 4 << 20;
constexpr int64_t kMostSymbolsOfUser = 8 << 20;
constexpr int64_t kMostSymbolsOfAllFiles = 16 << 20;
constexpr size_t kSymbolsReadAtOnce = 4096;
constexpr size_t kLongestSymbolBytes = 8192;
constexpr size_t kMostSearchedNameBytes = 16 << 20;
constexpr int kMostAliases = 8;

UserCounts& LoadedSymbols() {
  static auto& counts = *new UserCounts;
  return counts;
}

// Of `read`, `__read` and `__libc_read`, a programmer has called the first.
auto PlainnessOf(const std::string& name) {
  return std::tuple(name.empty(), name.find_first_not_of('_'), name.size());
}

}  // namespace

SymbolTable::SymbolTable(const ElfFile& file, uint32_t type, uid_t user)
    : file_(file), user_(user) {
  const std::vector<Elf64_Shdr> sections = file.ReadSections();
  const auto table = std::ranges::find(sections, type, &Elf64_Shdr::sh_type);
  if (table == sections.end() || table->sh_link >= sections.size()) return;
  names_ = sections[table->sh_link];
  const size_t count = table->sh_size / sizeof(Elf64_Sym);
  if (count > kMostSymbolsOfFile) return;
  charged_ = static_cast<int64_t>(count);
  const UserCounts::Totals loaded = LoadedSymbols().Add(user_, charged_);
  if (loaded.of_user > kMostSymbolsOfUser || loaded.of_all > kMostSymbolsOfAllFiles) {
    LoadedSymbols().Add(user_, -std::exchange(charged_, 0));
    return;
  }

  entries_.reserve(count);
  for (size_t done = 0; done < count; done += kSymbolsReadAtOnce) {
    for (const Elf64_Sym& symbol :
         file.ReadArray<Elf64_Sym>(table->sh_offset + done * sizeof(Elf64_Sym),
                                   std::min(kSymbolsReadAtOnce, count - done))) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_shndx == SHN_UNDEF ||
          (symbol.st_value | symbol.st_size) > UINT32_MAX) {
        continue;
      }
      entries_.push_back({static_cast<uint32_t>(symbol.st_value),
                          static_cast<uint32_t>(symbol.st_size), symbol.st_name});
    }
  }
  // A merge sort, since the linker leaves long runs in order.
  std::stable_sort(entries_.begin(), entries_.end(),
                   [](const Entry& a, const Entry& b) { return a.start < b.start; });
}

SymbolTable::~SymbolTable() { LoadedSymbols().Add(user_, -charged_); }

std::string SymbolTable::NameOf(const Entry& entry) const {
  if (entry.name >= names_.sh_size) return "";
  std::string name = file_.ReadAt(names_.sh_offset + entry.name, kLongestSymbolBytes);
  return name.substr(0, name.find('\0'));
}

std::optional<SymbolTable::Symbol> SymbolTable::At(uint64_t address,
                                                   std::optional<uint64_t> function_start) const {
  auto entry = std::ranges::upper_bound(entries_, address, {}, &Entry::start);
  if (entry == entries_.begin()) return std::nullopt;
  Symbol best{entry[-1].start};
  for (int aliases = 0; aliases < kMostAliases && entry != entries_.begin(); ++aliases) {
    if ((--entry)->start != best.start) break;
    if (entry->size == 0 ? function_start != best.start : address - best.start >= entry->size) {
      continue;
    }
    std::string name = NameOf(*entry);
    if (PlainnessOf(name) < PlainnessOf(best.name)) best.name = std::move(name);
  }
  if (best.name.empty()) return std::nullopt;
  return best;
}

std::optional<uint64_t> SymbolTable::AddressOf(absl::string_view name) const {
  if (names_.sh_size > kMostSearchedNameBytes) return std::nullopt;
  const size_t offset = file_.ReadAt(names_.sh_offset, names_.sh_size)
                            .find(absl::StrCat(name, absl::string_view("\0", 1)));
  const auto entry = std::ranges::find(entries_, offset, &Entry::name);
  if (entry == entries_.end()) return std::nullopt;
  return entry->start;
}

}  // namespace planetrace
