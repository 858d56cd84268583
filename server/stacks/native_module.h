#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/stacks/frame_rule.h"
#include "server/stacks/machine_code.h"
#include "server/stacks/native_frame.h"
#include "server/stacks/symbol_table.h"

namespace planetrace {

// The frame of code of which only the file is known.
NativeFrame FrameOfLibrary(const std::string& path);

// A program or library, and what has been looked up in it. All of a user's processes that map a
// file share one, which goes with the last of them. Any thread may call any method, and may block
// on the disk.
class NativeModule {
 public:
  struct Instruction {
    std::optional<uint64_t> function_start;  // By its call frame information.
    std::optional<FrameRule> rule;
    std::optional<CallSite> call;  // The call that ends with this byte, if any.
  };

  // Null if it is no ELF file with that header (see abi::Mapping), or too many files are open.
  static std::shared_ptr<NativeModule> Share(UniqueFd fd, uint64_t header, const std::string& path,
                                             uid_t user);
  // The daemon's own, which is the same as that of any process under this kernel.
  static std::shared_ptr<NativeModule> ShareVdso(uint64_t header);

  NativeModule(ElfFile file, const std::string& path, uid_t user);
  ~NativeModule();

  const ElfFile& file() const { return file_; }
  // Addresses are those that the file was linked for.
  Instruction InstructionAt(uint64_t address);
  NativeFrame FrameAt(uint64_t address);
  // Empty unless this is CPython.
  std::optional<uint64_t> InterpreterLoop();

 private:
  void LoadExports() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  NativeFrame Name(uint64_t address, std::optional<uint64_t> function_start)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MakeRoomForEntry() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ElfFile file_;
  const uid_t user_;
  absl::Mutex mutex_;
  NativeFrame library_ ABSL_GUARDED_BY(mutex_);
  std::optional<SymbolTable> exports_ ABSL_GUARDED_BY(mutex_);
  std::optional<SymbolTable> symbols_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> interpreter_loop_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, Instruction> instructions_ ABSL_GUARDED_BY(mutex_);
  // By the function's start where that is known, and else by the address.
  absl::flat_hash_map<uint64_t, NativeFrame> frames_ ABSL_GUARDED_BY(mutex_);
  size_t cached_entries_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
