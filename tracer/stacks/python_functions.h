// Gives code objects the ids that samples use, and tells the sink what each id means.
//
// A code object may be freed at any time, and another made at its address. So an entry is only a
// guess until Confirm has compared it with the object. From 3.12 each code object has a version of
// its own. Before that, its name, file and line table may all be new objects at the old addresses
// too, so their contents are compared as well.
#pragma once

#include <span>

#include "tracer/abi/stack_records.h"
#include "tracer/stacks/python_frames.h"
#include "tracer/stacks/python_objects.h"
#include "tracer/stacks/record_sink.h"

namespace planetrace::stacks {

class PythonFunctions {
 public:
  PythonFunctions(ProcessMemory memory, const PythonRuntime& runtime, RecordSink& sink)
      : memory_(memory), runtime_(runtime), objects_(memory, runtime), sink_(sink) {}

  // Call it before each stack. It may forget all ids, so that none has to be in mid-stack.
  void MakeRoom();
  // The id that the code object had when it was last seen, or a new one. None if it is no code.
  std::optional<uint16_t> Guess(uintptr_t code);
  // The same, after a look at the object.
  std::optional<uint16_t> Find(uintptr_t code);
  const CodeHeader& HeaderOf(uint16_t id) const { return functions_[id].header; }

  // Checks that these frames' ids still stand for their code objects, and writes those that the
  // sink has not had. After kStale, Guess gives new ids for those that do not.
  enum class Outcome { kConfirmed, kStale, kNoRoom };
  Outcome Confirm(std::span<const abi::PythonFrame> frames);

 private:
  static constexpr size_t kMostFunctions = 1 << 13;
  static constexpr size_t kMostTextBytes = 1024;
  // Of a name, a file or a line table, with its object's header.
  static constexpr size_t kMostComparedBytes = 512;
  static constexpr size_t kPiecesEach = 4;
  static constexpr size_t kFunctionsAtOnce = ProcessMemory::kMostPieces / kPiecesEach;

  struct Function {
    uintptr_t code;
    CodeHeader header;
    // For one without a version: how much of its file, name and line table `checksum` covers.
    uint16_t compared_bytes[3];
    bool is_written;
    bool is_stale;
    uint32_t last_confirmation;
    uint64_t checksum;
  };
  struct Copy {
    char header[PythonLayout::kMostCodeBytes];
    char contents[3 * kMostComparedBytes];
  };

  uint16_t& IndexOf(uintptr_t code);
  // Adds what has to be read to check `function`, and returns the end of the pieces.
  ProcessMemory::Piece* AddPieces(const Function& function, Copy& copy,
                                  ProcessMemory::Piece* pieces) const;
  static uint64_t ChecksumOf(const Function& function, const Copy& copy);
  // Marks those that have changed as stale. False if there are any.
  bool AreUnchanged(std::span<Function* const> functions);
  Outcome Write(Function& function);

  ProcessMemory memory_;
  const PythonRuntime& runtime_;
  PythonObjects objects_;
  RecordSink& sink_;
  uint32_t confirmations_ = 0;
  size_t count_ = 0;
  uint16_t index_[2 * kMostFunctions] = {};  // A hash table by address, of ids plus 1.
  Function functions_[kMostFunctions];       // By id.
  Copy copies_[kFunctionsAtOnce];
  char line_table_[abi::kMaxRecordBytes - sizeof(abi::PythonFunction) - 2 * kMostTextBytes];
};

}  // namespace planetrace::stacks
