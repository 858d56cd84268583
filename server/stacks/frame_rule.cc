#include "server/stacks/frame_rule.h"

#include <dwarf.h>
#include <elfutils/libdw.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

namespace planetrace {
namespace {

using RuleBase = FrameRule::Value::Base;

// As each architecture's ABI numbers them for DWARF.
#ifdef __aarch64__
constexpr int kDwarfSp = 31, kDwarfFp = 29, kDwarfOther = 30;
#else
constexpr int kDwarfSp = 7, kDwarfFp = 6, kDwarfOther = 3;
#endif

// Debian builds libelf and libdw without thread safety.
ABSL_CONST_INIT absl::Mutex libdw_mutex(absl::kConstInit);

template <typename Plain>
absl::string_view RawBytes(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string WithLength(const std::string& entry) {
  return absl::StrCat(RawBytes(static_cast<uint32_t>(entry.size())), entry);
}

// libdw takes call frame information only from an ELF file. This one holds nothing but an .eh_frame
// with that function at address 0, so libdw sees no byte of the job's that has not been checked.
std::string ImageWithOnly(const FrameDescription& description) {
  constexpr char kIdVersionAndNoAugmentation[] = {0, 0, 0, 0, 1, 0};
  std::string frames =
      WithLength(absl::StrCat(RawBytes(kIdVersionAndNoAugmentation), description.factors,
                              description.initial_instructions));
  const auto back_to_common = static_cast<uint32_t>(frames.size() + sizeof(uint32_t));
  frames += WithLength(absl::StrCat(RawBytes(back_to_common), RawBytes(uint64_t{0}),
                                    RawBytes(description.size), description.instructions));

  constexpr char kNames[16] = "\0.eh_frame";
  constexpr size_t kNamesAt = sizeof(Elf64_Ehdr) + 3 * sizeof(Elf64_Shdr);
  const Elf64_Shdr sections[3] = {
      {},
      {.sh_type = SHT_STRTAB, .sh_offset = kNamesAt, .sh_size = sizeof kNames},
      {.sh_name = 1,
       .sh_type = SHT_PROGBITS,
       .sh_offset = kNamesAt + sizeof kNames,
       .sh_size = frames.size()}};
  const Elf64_Ehdr header{
      .e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
      .e_type = ET_DYN,
      .e_machine = kOwnElfMachine,
      .e_version = EV_CURRENT,
      .e_shoff = sizeof header,
      .e_ehsize = sizeof header,
      .e_shentsize = sizeof(Elf64_Shdr),
      .e_shnum = std::size(sections),
      .e_shstrndx = 1};
  return absl::StrCat(RawBytes(header), RawBytes(sections), RawBytes(kNames), frames);
}

RuleBase BaseOfRegister(Dwarf_Word number) {
  if (number == kDwarfSp) return RuleBase::kSp;
  if (number == kDwarfFp) return RuleBase::kFp;
  return number == kDwarfOther ? RuleBase::kOther : RuleBase::kNone;
}

// An expression that does not have the form of a Value gives none.
FrameRule::Value ValueOfExpression(std::span<const Dwarf_Op> operations, bool is_location) {
  FrameRule::Value value;
  for (const Dwarf_Op& operation : operations) {
    const uint8_t atom = operation.atom;
    const auto number = static_cast<int32_t>(operation.number);
    if (atom == DW_OP_call_frame_cfa) {
      value = {.base = RuleBase::kCfa};
    } else if (atom >= DW_OP_breg0 && atom <= DW_OP_breg31) {
      value = {.base = BaseOfRegister(atom - DW_OP_breg0), .offset = number};
    } else if (atom == DW_OP_bregx) {
      value = {.base = BaseOfRegister(operation.number),
               .offset = static_cast<int32_t>(operation.number2)};
    } else if (atom == DW_OP_regx) {
      return {.base = BaseOfRegister(operation.number)};
    } else if (atom == DW_OP_plus_uconst) {
      int32_t& sum = value.is_loaded ? value.addend : value.offset;
      sum = static_cast<int32_t>(sum + operation.number);
    } else if (atom == DW_OP_deref && !value.is_loaded) {
      value.is_loaded = true;
    } else if (atom == DW_OP_stack_value) {
      is_location = false;
    } else {
      return {};
    }
  }
  if (is_location && std::exchange(value.is_loaded, true)) return {};
  return value;
}

struct RegisterRule {
  FrameRule::Value value;
  bool is_undefined = false;
};

RegisterRule RuleOfRegister(Dwarf_Frame* frame, int number) {
  Dwarf_Op room[3];
  Dwarf_Op* operations = nullptr;
  size_t count = 0;
  if (dwarf_frame_register(frame, number, room, &operations, &count) != 0) return {};
  if (count != 0) return {ValueOfExpression({operations, count}, /*is_location=*/true)};
  // A register that was not saved still has the caller's value. libdw calls RBX undefined then.
  return {{.base = BaseOfRegister(number)}, operations != nullptr};
}

}  // namespace

std::optional<FrameRule> FrameRuleAt(const FrameDescription& description, uint64_t address) {
  std::string image = ImageWithOnly(description);
  const absl::MutexLock lock(&libdw_mutex);
  elf_version(EV_CURRENT);
  const std::unique_ptr<Elf, decltype(&elf_end)> elf(elf_memory(image.data(), image.size()),
                                                     elf_end);
  const std::unique_ptr<Dwarf_CFI, decltype(&dwarf_cfi_end)> cfi(dwarf_getcfi_elf(elf.get()),
                                                                 dwarf_cfi_end);
  Dwarf_Frame* frame = nullptr;
  if (dwarf_cfi_addrframe(cfi.get(), address - description.start, &frame) != 0) return std::nullopt;
  const std::unique_ptr<Dwarf_Frame, decltype(&free)> owned_frame(frame, free);

  Dwarf_Op* operations = nullptr;
  size_t count = 0;
  if (dwarf_frame_cfa(frame, &operations, &count) != 0) return std::nullopt;
  const RegisterRule return_address =
      RuleOfRegister(frame, dwarf_frame_info(frame, nullptr, nullptr, nullptr));
  return FrameRule{.cfa = ValueOfExpression({operations, count}, /*is_location=*/false),
                   .return_address = return_address.value,
                   .fp = RuleOfRegister(frame, kDwarfFp).value,
                   .other = RuleOfRegister(frame, kDwarfOther).value,
                   .is_outermost = return_address.is_undefined,
                   .is_signal_frame = description.is_signal_frame};
}

}  // namespace planetrace
