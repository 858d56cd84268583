#pragma once

#include <map>
#include <memory>

#include "server/stacks/mapped_file.h"
#include "server/stacks/native_module.h"

namespace planetrace {

// Where one process has which code, by its kMappings records.
class AddressSpace {
 public:
  struct Location {
    NativeModule* module = nullptr;        // Null if its file cannot be read, or it has none.
    uint64_t address = 0;                  // In the module.
    const NativeFrame* library = nullptr;  // Null if there is no code.
  };

  explicit AddressSpace(FileSource files) : files_(std::move(files)) {}

  void Add(const MappedFile& file);
  void Clear() { regions_.clear(); }
  // It is valid until the next Add.
  Location Locate(uint64_t address) const;

 private:
  struct Region {
    uint64_t start;
    uint64_t offset;
    std::shared_ptr<NativeModule> module;
    NativeFrame library;
  };

  std::shared_ptr<NativeModule> ModuleOf(const MappedFile& file) const;

  FileSource files_;
  std::map<uint64_t, Region> regions_;  // By their ends.
};

}  // namespace planetrace
