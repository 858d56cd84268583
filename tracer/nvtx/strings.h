// The strings that a job registers with NVTX and then refers to by handle, for as long as it runs.
#pragma once

#include <cstdint>
#include <string_view>

namespace planetrace::agent {

enum class NvtxStringKind : uint8_t { kMessage, kXlaTitle, kDomain, kCategory };

struct NvtxString {
  const char* text;  // Ends in a NUL.
  uint64_t cache;    // For Name::Cached.
  uint64_t key;
  NvtxString* next;
  NvtxStringKind kind;
  uint8_t track;  // A domain's.
};

// Equal strings share one entry. Past 60 MiB of XLA's titles, or 4 MiB of the rest, new ones share
// an entry that says so.
NvtxString& RegisterNvtxString(NvtxStringKind kind, std::string_view text);

// `key` tells a category's number and domain.
void NameNvtxCategory(uint64_t key, std::string_view text);
const NvtxString* FindNvtxCategory(uint64_t key);

// Wide text as UTF-8, whatever the job's locale is.
class NarrowText {
 public:
  explicit NarrowText(const wchar_t* wide);
  NarrowText(const NarrowText&) = delete;
  NarrowText& operator=(const NarrowText&) = delete;
  ~NarrowText();

  std::string_view view() const { return {data_, size_}; }

 private:
  char short_text_[512];
  char* data_ = short_text_;
  size_t size_ = 0;
  size_t capacity_ = sizeof short_text_;
};

}  // namespace planetrace::agent
