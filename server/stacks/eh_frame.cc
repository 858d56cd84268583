#include "server/stacks/eh_frame.h"

#include <dwarf.h>

#include <cstring>

namespace planetrace {
namespace {

constexpr size_t kMostEntryBytes = 64 << 10;
constexpr uint64_t kMostRegisters = 128;
constexpr uint64_t kMostExpressionBytes = 64;
constexpr int kMostRememberedStates = 32;

// Once it has run out of bytes, it gives zeros and is no longer ok.
class CfiReader {
 public:
  explicit CfiReader(absl::string_view bytes) : rest_(bytes) {}

  bool ok() const { return ok_; }
  absl::string_view rest() const { return rest_; }
  void Require(bool holds) { ok_ = ok_ && holds; }

  absl::string_view Bytes(uint64_t count) {
    Require(count <= rest_.size());
    const absl::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  template <typename Number>
  Number Fixed() {
    Number number = 0;
    if (const auto bytes = Bytes(sizeof number); ok_) memcpy(&number, bytes.data(), sizeof number);
    return number;
  }
  // A signed one is passed over correctly too.
  uint64_t Leb128() {
    uint64_t number = 0;
    for (int shift = 0; shift < 63; shift += 7) {
      const auto byte = Fixed<uint8_t>();
      number |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return number;
    }
    ok_ = false;
    return 0;
  }
  // Without the base that `encoding` may name.
  uint64_t Pointer(uint8_t encoding) {
    const int format = encoding & 0x0f;
    if (format == DW_EH_PE_sdata4) return Fixed<int32_t>();
    if (format == DW_EH_PE_udata4) return Fixed<uint32_t>();
    Require(format == DW_EH_PE_absptr || format == DW_EH_PE_udata8 || format == DW_EH_PE_sdata8);
    return Fixed<uint64_t>();
  }

 private:
  absl::string_view rest_;
  bool ok_ = true;
};

// r: a register. n: a number. e: an expression. A digit: so many bytes. Null if it is refused.
const char* OperandsOf(uint8_t opcode) {
  constexpr uint8_t kHighBits = 0xc0;  // Three opcodes have an operand in their low six bits.
  switch ((opcode & kHighBits) != 0 ? opcode & kHighBits : opcode) {
    case DW_CFA_nop:
    case DW_CFA_advance_loc:
    case DW_CFA_restore:
    case DW_CFA_remember_state:
    case DW_CFA_restore_state:
    case DW_CFA_AARCH64_negate_ra_state:
      return "";
    case DW_CFA_advance_loc1:
      return "1";
    case DW_CFA_advance_loc2:
      return "2";
    case DW_CFA_advance_loc4:
      return "4";
    case DW_CFA_offset:
    case DW_CFA_def_cfa_offset:
    case DW_CFA_def_cfa_offset_sf:
    case DW_CFA_GNU_args_size:
      return "n";
    case DW_CFA_restore_extended:
    case DW_CFA_undefined:
    case DW_CFA_same_value:
    case DW_CFA_def_cfa_register:
      return "r";
    case DW_CFA_register:
      return "rr";
    case DW_CFA_offset_extended:
    case DW_CFA_offset_extended_sf:
    case DW_CFA_def_cfa:
    case DW_CFA_def_cfa_sf:
    case DW_CFA_val_offset:
    case DW_CFA_val_offset_sf:
      return "rn";
    case DW_CFA_def_cfa_expression:
      return "e";
    case DW_CFA_expression:
    case DW_CFA_val_expression:
      return "re";
    default:
      return nullptr;
  }
}

bool AreModestInstructions(absl::string_view instructions) {
  CfiReader reader(instructions);
  int states = 0;
  while (reader.ok() && !reader.rest().empty()) {
    const auto opcode = reader.Fixed<uint8_t>();
    const char* operands = OperandsOf(opcode);
    if (opcode == DW_CFA_remember_state) ++states;
    if (opcode == DW_CFA_restore_state) --states;
    if (operands == nullptr || states < 0 || states > kMostRememberedStates) return false;
    for (const char operand : absl::string_view(operands)) {
      if (operand == 'r') {
        reader.Require(reader.Leb128() < kMostRegisters);
      } else if (operand == 'n') {
        reader.Leb128();
      } else if (operand == 'e') {
        reader.Require(reader.Bytes(reader.Leb128()).size() <= kMostExpressionBytes);
      } else {
        reader.Bytes(operand - '0');
      }
    }
  }
  return reader.ok();
}

// What follows the entry's length.
std::string ReadCfiEntry(const ElfFile& file, uint64_t address) {
  const auto length = CfiReader(file.ReadAtAddress(address, sizeof(uint32_t))).Fixed<uint32_t>();
  return length > kMostEntryBytes ? "" : file.ReadAtAddress(address + sizeof length, length);
}

struct IndexedEntry {
  uint64_t function_start;
  uint64_t address;
};

// The last entry of .eh_frame_hdr's sorted table that starts at or before `address`.
std::optional<IndexedEntry> SearchFrameIndex(const ElfFile& file, uint64_t address) {
  // As every linker writes it.
  struct Head {
    uint8_t version, frames_encoding, count_encoding, table_encoding;
    uint32_t frames, count;
  };
  struct Row {
    int32_t function_start, entry;  // From the head.
  };
  const Elf64_Phdr* index = file.FindSegment(PT_GNU_EH_FRAME);
  if (index == nullptr) return std::nullopt;
  const std::vector<Head> head = file.ReadArray<Head>(index->p_offset, 1);
  if (head.empty() || head[0].version != 1 || (head[0].frames_encoding & 7) != DW_EH_PE_udata4 ||
      head[0].count_encoding != DW_EH_PE_udata4 ||
      head[0].table_encoding != (DW_EH_PE_datarel | DW_EH_PE_sdata4)) {
    return std::nullopt;
  }
  std::optional<IndexedEntry> found;
  for (uint64_t low = 0, high = head[0].count; low < high;) {
    const uint64_t middle = (low + high) / 2;
    const auto row = file.ReadArray<Row>(index->p_offset + sizeof(Head) + middle * sizeof(Row), 1);
    if (row.empty() || index->p_vaddr + row[0].function_start > address) {
      high = middle;
    } else {
      found = {index->p_vaddr + row[0].function_start, index->p_vaddr + row[0].entry};
      low = middle + 1;
    }
  }
  return found;
}

struct EntryLayout {
  uint8_t pointer_encoding = DW_EH_PE_absptr;
  bool has_augmentation = false;
};

std::optional<EntryLayout> ReadCommonEntry(absl::string_view entry, FrameDescription& description) {
  CfiReader reader(entry);
  reader.Require(reader.Fixed<uint32_t>() == 0);
  const auto version = reader.Fixed<uint8_t>();
  reader.Require(version == 1 || version == 3);
  const absl::string_view letters = reader.Bytes(reader.rest().find('\0'));
  reader.Bytes(1);
  const absl::string_view factors = reader.rest();
  reader.Leb128();
  reader.Leb128();
  reader.Require(reader.Fixed<uint8_t>() < kMostRegisters);
  description.factors = std::string(factors.substr(0, factors.size() - reader.rest().size()));

  EntryLayout layout{.has_augmentation = !letters.empty()};
  reader.Require(letters.empty() || letters[0] == 'z');
  CfiReader augmentation(layout.has_augmentation ? reader.Bytes(reader.Leb128()) : "");
  for (const char letter : letters) {
    if (letter == 'R') layout.pointer_encoding = augmentation.Fixed<uint8_t>();
    if (letter == 'L') augmentation.Bytes(1);
    if (letter == 'P') augmentation.Pointer(augmentation.Fixed<uint8_t>());
    if (letter == 'S') description.is_signal_frame = true;
  }
  description.initial_instructions = std::string(reader.rest());
  if (!reader.ok() || !augmentation.ok()) return std::nullopt;
  return layout;
}

}  // namespace

std::optional<FrameDescription> FindFrameDescription(const ElfFile& file, uint64_t address) {
  const std::optional<IndexedEntry> indexed = SearchFrameIndex(file, address);
  if (!indexed) return std::nullopt;
  FrameDescription description{.start = indexed->function_start};
  const std::string entry = ReadCfiEntry(file, indexed->address);
  CfiReader reader(entry);
  const uint64_t common_address = indexed->address + sizeof(uint32_t) - reader.Fixed<uint32_t>();
  const auto layout = ReadCommonEntry(ReadCfiEntry(file, common_address), description);
  if (!layout) return std::nullopt;
  reader.Pointer(layout->pointer_encoding);  // The start, which the index has too.
  description.size = reader.Pointer(layout->pointer_encoding);
  if (layout->has_augmentation) reader.Bytes(reader.Leb128());
  description.instructions = std::string(reader.rest());
  if (!reader.ok() || address - description.start >= description.size ||
      !AreModestInstructions(description.initial_instructions) ||
      !AreModestInstructions(description.instructions)) {
    return std::nullopt;
  }
  return description;
}

}  // namespace planetrace
