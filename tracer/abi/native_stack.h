// The native part of a stack sample, which the daemon unwinds. Nothing here may change.
//
//   kMappings (libz.so.1)   kMappings (libc.so.6)   kThreadSample: Python frames | NativeStack |
//   words
//
// A sample holds a few registers and a sparse copy of the stack. Unwinding needs only return
// addresses and saved frame pointers, so the copy has just the words that point into code or
// further up the same stack. That is about a tenth of them, and leaves out the job's data.
//
// Each mapping of code is described once, before the first sample that points into it.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "tracer/abi/stack_records.h"

namespace planetrace::abi {

// The hash that the fields below mean. It is never 0.
inline uint64_t Fingerprint(std::string_view bytes) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  uint64_t hash = bytes.size();
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    memcpy(&word, bytes.data(), sizeof word);
    hash = (hash ^ word) * kOdd;
    hash ^= hash >> 32;
  }
  return hash | 1;
}

// Of an ELF file, the part that `Mapping::header` covers.
inline constexpr size_t kElfHeaderBytes = 64;

// kMappings, followed by the path. It replaces the earlier mappings that it overlaps.
struct Mapping {
  enum class Kind : uint8_t { kFile = 1, kVdso = 2, kAnonymous = 3 };

  // Names the descriptor that an agent has passed for it, in a kMappedFile before this record.
  uint64_t Ticket() const { return header ^ inode; }

  RecordHead head;
  uint64_t start;  // These four are as in /proc/PID/maps.
  uint64_t end;
  uint64_t offset;
  uint64_t inode;
  uint64_t header;  // The fingerprint of the ELF header in memory. 0 if there is none.
  uint16_t path_bytes;
  Kind kind;
  uint8_t is_deleted;  // Whatever the path leads to now is another file.
  uint8_t lacks_file;  // The agent could not pass the file, so the daemon need not wait for it.
  uint8_t unused[3];
};
static_assert(sizeof(Mapping) == 64);

// A register that is not known is 0. Of a blocked thread, the kernel gives only the first two.
struct NativeRegisters {
  uint64_t pc;
  uint64_t sp;
  uint64_t fp;     // RBP, or X29.
  uint64_t other;  // RBX, which addresses the frames of functions that realign the stack; or X30.
};

// Fingerprints of a thread's Python frames.
struct PythonKeys {
  static PythonKeys Of(std::span<const PythonFrame> frames) {
    const auto fingerprint = [](std::span<const PythonFrame> some) {
      return Fingerprint({reinterpret_cast<const char*>(some.data()), some.size_bytes()});
    };
    size_t entry = 0;
    while (entry < frames.size() && frames[entry].is_entry == 0) ++entry;
    if (entry == frames.size()) return {fingerprint(frames), 0};
    return {fingerprint(frames), fingerprint(frames.subspan(entry + 1)) + frames[entry].function};
  }
  bool operator==(const PythonKeys&) const = default;

  uint64_t all;
  // Of the path to the last call of Python by native code. It stays the same while that call runs.
  uint64_t callers;
};

// The `native_bytes` of a kThreadSample are either none, or this and then StackWords in the order
// of their addresses.
struct NativeStack {
  // The thread was on no core at the tick when this was asked for, and the kernel took it some
  // microseconds after the thread ran again. So it does not go with this sample's Python frames.
  static constexpr uint32_t kIsLate = 1;
  // Python ran on meanwhile. So it tells only which native code had called Python.
  static constexpr uint32_t kPythonMoved = 2;

  NativeRegisters registers;
  PythonKeys python;      // Of the frames that it goes with.
  uint32_t copied_bytes;  // How much of the stack the words were picked from.
  uint32_t flags;
};
static_assert(sizeof(NativeStack) == 56);

// A word of the stack, and where it was.
class StackWord {
 public:
  static constexpr int kValueBits = 48;  // Above them, arm64 signs its return addresses.
  static constexpr uint64_t kValueMask = (uint64_t{1} << kValueBits) - 1;

  StackWord() = default;
  StackWord(uint16_t index, uint64_t value)
      : bits_(uint64_t{index} << kValueBits | (value & kValueMask)) {}

  // The word was at `sp + 8 * index()`.
  uint32_t index() const { return static_cast<uint32_t>(bits_ >> kValueBits); }
  uint64_t value() const { return bits_ & kValueMask; }

 private:
  uint64_t bits_;
};
static_assert(sizeof(StackWord) == 8);
inline constexpr uint32_t kMaxStackWords = 1024;

}  // namespace planetrace::abi
