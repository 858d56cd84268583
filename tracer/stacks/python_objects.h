// Reads strings, dicts and attributes out of a CPython's memory. Without the GIL any of them may
// have been freed, so each object's type is checked, and no size is trusted.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tracer/stacks/python_layout.h"

namespace planetrace::stacks {

class PythonObjects {
 public:
  PythonObjects(ProcessMemory memory, const PythonRuntime& runtime)
      : memory_(memory), runtime_(runtime) {}

  // Where a string keeps its characters.
  struct Text {
    uintptr_t address;
    size_t length;
    size_t width;  // The bytes of each.
    bool is_ascii;
  };
  std::optional<Text> FindText(uintptr_t string) const;
  // Writes it into `to` as UTF-8. What does not fit is cut from the start, which says the least.
  std::optional<std::string_view> ReadText(const Text& text, std::span<char> to) const;
  std::optional<std::string_view> ReadString(uintptr_t string, std::span<char> to) const;

  // A dict's entries, in the order of their insertion.
  struct Entries {
    bool operator==(const Entries&) const = default;

    uintptr_t address = 0;
    size_t count = 0;
    bool have_hashes = false;  // Otherwise every key is a string.
    uintptr_t values = 0;      // An array, if they are kept apart from the keys.
  };
  // None if it is no dict.
  Entries EntriesOf(uintptr_t dict) const;

  // These give 0 for what they do not find.

  // `known_key` is the address that this key had when it was last found, or 0. Names are interned,
  // so it usually saves reading any key.
  uintptr_t ValueOf(const Entries& entries, std::string_view key, uintptr_t& known_key) const;
  // For a key that is a positive int below 2^61, which is its own hash.
  uintptr_t ValueOf(const Entries& entries, uint64_t key) const;
  // Looks only among the object's own attributes.
  uintptr_t AttributeOf(uintptr_t object, std::string_view name, uintptr_t& known_key) const;

 private:
  Entries EntriesOfKeys(uintptr_t keys, uintptr_t values) const;
  // The value of the first entry for which `matches(hash, key)` holds.
  template <typename Predicate>
  uintptr_t FindValue(const Entries& entries, Predicate matches) const;

  ProcessMemory memory_;
  const PythonRuntime& runtime_;
};

}  // namespace planetrace::stacks
