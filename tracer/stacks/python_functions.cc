#include "tracer/stacks/python_functions.h"

#include <algorithm>
#include <utility>

#include "tracer/stacks/python_checksum.h"

namespace planetrace::stacks {

void PythonFunctions::MakeRoom() {
  if (count_ + abi::kMaxPythonFrames <= kMostFunctions) return;
  count_ = 0;
  std::ranges::fill(index_, 0);
}

uint16_t& PythonFunctions::IndexOf(uintptr_t code) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  // The table is at most half full, so the search ends.
  for (size_t slot = code * kGoldenRatio >> 40;; ++slot) {
    uint16_t& entry = index_[slot % std::size(index_)];
    if (entry == 0 || functions_[entry - 1].code == code) return entry;
  }
}

std::optional<uint16_t> PythonFunctions::Guess(uintptr_t code) {
  const uint16_t entry = IndexOf(code);
  if (entry == 0 || functions_[entry - 1].is_stale) return Find(code);
  return entry - 1;
}

std::optional<uint16_t> PythonFunctions::Find(uintptr_t code) {
  const std::optional<CodeHeader> header = CodeHeader::Read(memory_, runtime_, code);
  if (!header) return std::nullopt;
  uint16_t& entry = IndexOf(code);
  if (entry == 0 || functions_[entry - 1].is_stale || functions_[entry - 1].header != *header) {
    // It gets a new id, or a sample of it could pass for a repeat of one of the old function.
    if (count_ == kMostFunctions) return std::nullopt;
    Function& function = functions_[count_] = {};
    function.code = code;
    function.header = *header;
    entry = static_cast<uint16_t>(++count_);
  }
  return entry - 1;
}

ProcessMemory::Piece* PythonFunctions::AddPieces(const Function& function, Copy& copy,
                                                 ProcessMemory::Piece* pieces) const {
  *pieces++ = {function.code, copy.header, CodeHeader::Bytes(runtime_.layout)};
  if (function.header.version != 0) return pieces;
  const uintptr_t objects[] = {function.header.file, function.header.name,
                               function.header.line_table};
  char* to = copy.contents;
  for (size_t i = 0; i < std::size(objects); to += function.compared_bytes[i++]) {
    // From the size on, which leaves out the count of references.
    *pieces++ = {objects[i] + kObjectSizeAt, to, function.compared_bytes[i]};
  }
  return pieces;
}

uint64_t PythonFunctions::ChecksumOf(const Function& function, const Copy& copy) {
  const uint16_t* bytes = function.compared_bytes;
  return ChangeChecksum({copy.contents, size_t{bytes[0]} + bytes[1] + bytes[2]});
}

bool PythonFunctions::AreUnchanged(std::span<Function* const> functions) {
  ProcessMemory::Piece pieces[ProcessMemory::kMostPieces];
  ProcessMemory::Piece* end = pieces;
  for (size_t i = 0; i < functions.size(); ++i) end = AddPieces(*functions[i], copies_[i], end);
  const bool were_read = memory_.ReadAll({pieces, end});
  bool are_unchanged = true;
  for (size_t i = 0; i < functions.size(); ++i) {
    Function& function = *functions[i];
    if (!were_read || CodeHeader::Decode(runtime_, copies_[i].header) != function.header ||
        ChecksumOf(function, copies_[i]) != function.checksum) {
      function.is_stale = true;
      are_unchanged = false;
    }
  }
  return are_unchanged;
}

PythonFunctions::Outcome PythonFunctions::Write(Function& function) {
  const auto stale = [&function] {
    function.is_stale = true;
    return Outcome::kStale;
  };
  const CodeHeader& header = function.header;
  const std::optional<PythonObjects::Text> file = objects_.FindText(header.file);
  const std::optional<PythonObjects::Text> name = objects_.FindText(header.name);
  char table_head[kBytesDataAt];
  if (!file || !name || !memory_.Read(header.line_table, table_head, sizeof table_head) ||
      FieldIn(table_head, kObjectTypeAt) != runtime_.types.bytes) {
    return stale();
  }
  const size_t table_bytes = std::min(FieldIn(table_head, kObjectSizeAt), sizeof line_table_);

  // The checksum is taken before the texts are read and checked after, so it vouches for them.
  if (header.version == 0) {
    const auto compared = [](size_t object_bytes) {
      return static_cast<uint16_t>(std::min(object_bytes - kObjectSizeAt, kMostComparedBytes));
    };
    const auto string_bytes = [this](uintptr_t string, const PythonObjects::Text& text) {
      const auto most_head_bytes = static_cast<size_t>(runtime_.layout.objects.wide_text);
      const size_t head_bytes = text.address - string;
      return head_bytes > most_head_bytes ? most_head_bytes : head_bytes + text.length * text.width;
    };
    function.compared_bytes[0] = compared(string_bytes(header.file, *file));
    function.compared_bytes[1] = compared(string_bytes(header.name, *name));
    function.compared_bytes[2] = compared(kBytesDataAt + table_bytes);
    ProcessMemory::Piece pieces[kPiecesEach];
    if (!memory_.ReadAll({pieces, AddPieces(function, copies_[0], pieces)})) return stale();
  }
  function.checksum = ChecksumOf(function, copies_[0]);

  char file_buffer[kMostTextBytes];
  char name_buffer[kMostTextBytes];
  const std::optional<std::string_view> file_text = objects_.ReadText(*file, file_buffer);
  const std::optional<std::string_view> name_text = objects_.ReadText(*name, name_buffer);
  Function* const just_this[] = {&function};
  if (!file_text || !name_text ||
      !memory_.Read(header.line_table + kBytesDataAt, line_table_, table_bytes) ||
      !AreUnchanged(just_this)) {
    return stale();
  }
  abi::PythonFunction record = {};
  record.id = static_cast<uint32_t>(&function - functions_);
  record.first_line = header.first_line;
  record.file_bytes = static_cast<uint16_t>(file_text->size());
  record.name_bytes = static_cast<uint16_t>(name_text->size());
  record.python_minor = static_cast<uint16_t>(runtime_.layout.minor);
  record.line_table_bytes = static_cast<uint32_t>(table_bytes);
  function.is_written =
      sink_.Write(abi::RecordType::kPythonFunction,
                  {BytesOf(&record), *file_text, *name_text, BytesOf(line_table_, table_bytes)});
  return function.is_written ? Outcome::kConfirmed : Outcome::kNoRoom;
}

PythonFunctions::Outcome PythonFunctions::Confirm(std::span<const abi::PythonFrame> frames) {
  ++confirmations_;
  Function* batch[kFunctionsAtOnce];
  size_t batched = 0;
  bool are_unchanged = true;
  for (const abi::PythonFrame& frame : frames) {
    Function& function = functions_[frame.function];
    if (std::exchange(function.last_confirmation, confirmations_) == confirmations_) continue;
    if (!function.is_written) {
      if (const Outcome outcome = Write(function); outcome != Outcome::kConfirmed) return outcome;
      continue;
    }
    batch[batched++] = &function;
    if (batched == kFunctionsAtOnce) {
      are_unchanged &= AreUnchanged({batch, std::exchange(batched, 0)});
    }
  }
  are_unchanged &= AreUnchanged({batch, batched});
  return are_unchanged ? Outcome::kConfirmed : Outcome::kStale;
}

}  // namespace planetrace::stacks
