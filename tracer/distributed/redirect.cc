#include "tracer/distributed/redirect.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace planetrace::agent {
namespace {

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.

// The value of an entry of the dynamic section, or 0. glibc has made its addresses absolute.
ElfW(Addr) DynamicEntry(const link_map& library, ElfW(Sxword) tag) {
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_ptr;
  }
  return 0;
}

std::span<const ElfW(Rela)> RelocationsAt(const link_map& library, int table_tag, int size_tag) {
  return {reinterpret_cast<const ElfW(Rela)*>(DynamicEntry(library, table_tag)),
          DynamicEntry(library, size_tag) / sizeof(ElfW(Rela))};
}

// Calls `visit(redirection, pointer, name, symbol)` for each of the library's pointers to one of
// the functions.
template <typename Visit>
void ForEachPointer(const link_map& library, std::string_view common_prefix,
                    std::span<const Redirection> redirections, Visit&& visit) {
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(DynamicEntry(library, DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(DynamicEntry(library, DT_STRTAB));
  // The first relocations, and by far the most, name no symbol.
  const auto data = RelocationsAt(library, DT_RELA, DT_RELASZ);
  const size_t relative = std::min<size_t>(DynamicEntry(library, DT_RELACOUNT), data.size());
  for (const auto table :
       {data.subspan(relative), RelocationsAt(library, DT_JMPREL, DT_PLTRELSZ)}) {
    for (const ElfW(Rela) & relocation : table) {
      const ElfW(Sym)& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_shndx == SHN_UNDEF ||
          relocation.r_addend != 0) {
        continue;
      }
      const char* name = names + symbol.st_name;
      if (strncmp(name, common_prefix.data(), common_prefix.size()) != 0) continue;
      for (const Redirection& redirection : redirections) {
        if (!std::string_view(name).starts_with(redirection.symbol)) continue;
        visit(redirection, reinterpret_cast<void**>(library.l_addr + relocation.r_offset), name,
              symbol);
      }
    }
  }
}

// The pages that the loader made read-only once it had filled in their pointers.
std::span<char> RelroPagesOf(const link_map& library) {
  struct Search {
    ElfW(Addr) base;
    std::span<char> pages;
  } search{library.l_addr, {}};
  const auto look = [](dl_phdr_info* object, size_t /*size*/, void* pointer) {
    Search& wanted = *static_cast<Search*>(pointer);
    if (object->dlpi_addr != wanted.base) return 0;
    const auto page_of = [](ElfW(Addr) address) {
      return reinterpret_cast<char*>(address - address % getpagesize());
    };
    for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      const ElfW(Addr) start = wanted.base + segment.p_vaddr;
      if (segment.p_type == PT_GNU_RELRO) {
        wanted.pages = {page_of(start), page_of(start + segment.p_memsz)};
      }
    }
    return 1;
  };
  dl_iterate_phdr(look, &search);
  return search.pages;
}

}  // namespace

RedirectResult RedirectCalls(void* library, std::string_view common_prefix,
                             std::span<const Redirection> redirections) {
  link_map* map = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) return RedirectResult::kLacksRequiredCall;

  struct Change {
    void** pointer;
    void* wrapper;
  } changes[256];
  size_t count = 0;
  ForEachPointer(
      *map, common_prefix, redirections,
      [&](const Redirection& redirection, void** pointer, const char* name, const auto& symbol) {
        auto* own = reinterpret_cast<char*>(map->l_addr + symbol.st_value);
        void* interposed = dlsym(RTLD_DEFAULT, name);
        const bool is_overload =
            redirection.wrapped->code != nullptr && redirection.wrapped->code != own;
        if (is_overload || count == std::size(changes)) return;
        *redirection.wrapped = {interposed != nullptr ? interposed : own, own, symbol.st_size};
        changes[count++] = {pointer, redirection.wrapper};
      });
  dlerror();  // The job must not find the error of a lookup that it did not make.
  const auto is_missing = [](const Redirection& redirection) {
    return redirection.is_required && redirection.wrapped->address == nullptr;
  };
  if (count == std::size(changes) || std::ranges::any_of(redirections, is_missing)) {
    return RedirectResult::kLacksRequiredCall;
  }

  const std::span<char> relro = RelroPagesOf(*map);
  if (mprotect(relro.data(), relro.size(), PROT_READ | PROT_WRITE) != 0) {
    return RedirectResult::kReadOnly;
  }
  for (const Change& change : std::span(changes, count)) {
    __atomic_store_n(change.pointer, change.wrapper, __ATOMIC_RELEASE);
  }
  mprotect(relro.data(), relro.size(), PROT_READ);
  return RedirectResult::kDone;
}

// NOLINTEND(performance-no-int-to-ptr)

}  // namespace planetrace::agent
