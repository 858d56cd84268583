#include <dlfcn.h>
#include <elf.h>
#include <gmock/gmock.h>

#include <random>

#include "server/outside/exported_symbols.h"
#include "server/outside/mapped_programs.h"
#include "server/outside/refusal.h"

namespace planetrace {
namespace {

TEST(ExportedSymbols, AreWhereTheDynamicLinkerFindsThemAndGarbageGivesNoCrash) {
  const auto memory = stacks::ProcessMemory::OfThisProcess();
  Dl_info libc{};
  void* const symbol = dlsym(RTLD_DEFAULT, "getppid");
  ASSERT_NE(dladdr(symbol, &libc), 0);
  const auto image = reinterpret_cast<uintptr_t>(libc.dli_fbase);
  EXPECT_EQ(FindExportedSymbol(memory, image, "getppid"), reinterpret_cast<uintptr_t>(symbol));
  EXPECT_EQ(FindExportedSymbol(memory, image, "getppi"), 0);

  // Hash tables of small random numbers are full of circles.
  struct {
    Elf64_Ehdr header{
        .e_ident = {ELFMAG0, 'E', 'L', 'F', ELFCLASS64}, .e_phoff = sizeof header, .e_phnum = 2};
    Elf64_Phdr segments[2] = {{.p_type = PT_LOAD},
                              {.p_type = PT_DYNAMIC, .p_vaddr = sizeof header + sizeof segments}};
    Elf64_Dyn entries[4] = {{DT_HASH, {512}}, {DT_SYMTAB, {512}}, {DT_STRTAB, {512}}, {}};
    uint32_t words[1024] = {};
  } file;
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    file.entries[0].d_tag = round % 2 == 0 ? DT_HASH : DT_GNU_HASH;
    for (uint32_t& word : file.words) word = random() % 8 * 2;
    EXPECT_EQ(FindExportedSymbol(memory, reinterpret_cast<uintptr_t>(&file), "name"), 0);
  }
}

TEST(MappedPrograms, AreTheFilesWithCode) {
  const std::vector<MappedProgram> programs = ParseMappedPrograms(
      "00400000-0041f000 r--p 00000000 fe:00 12     /opt/my env/python3 (deleted)\n"
      "0041f000-006d2000 r-xp 0001f000 fe:00 12     /opt/my env/python3 (deleted)\n"
      "7f0000000000-7f0000001000 r--p 00000000 fe:00 13     /data/libpython.tar\n"
      "7f0000002000-7f0000003000 r-xp 00000000 00:00 0      [vdso]\n"
      "7f0000004000-7f0000005000 rw-p 00000000 00:00 0 \n");
  ASSERT_EQ(programs.size(), 1);
  EXPECT_EQ(programs[0].address, 0x400000);
  EXPECT_EQ(programs[0].name(), "python3 (deleted)");
}

TEST(Refusal, BlamesYamaOnlyWhereNothingElseStandsInTheWay) {
  using testing::HasSubstr;
  const ProcessStatus user{.uid = {7, 7, 7}, .gid = {8, 8, 8}};
  RefusalFacts facts{.reader = user, .target = user, .owner_of_files = 7, .yama_scope = 1};
  EXPECT_THAT(ExplainRefusal(facts), HasSubstr("kernel.yama.ptrace_scope=0"));
  facts.target.uid = {9, 9, 9};
  EXPECT_THAT(ExplainRefusal(facts), HasSubstr("another user, uid 9"));
  facts.reader.effective_capabilities = Credentials::kAllCapabilities;
  EXPECT_THAT(ExplainRefusal(facts), HasSubstr("AppArmor"));
  facts.yama_scope = 3;
  EXPECT_THAT(ExplainRefusal(facts), HasSubstr("Yama lets nobody"));
}

}  // namespace
}  // namespace planetrace
