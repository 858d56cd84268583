#include "tracer/nvtx/strings.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cwchar>
#include <new>

#include "tracer/abi/records.h"
#include "tracer/agent/hash.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr size_t kBuckets = 16384;
constexpr size_t kBlockBytes = 256 << 10;
constexpr size_t kBlocks = 512;  // Both budgets, even if every block is left half empty.
constexpr uint32_t kFirstDomainTrack = static_cast<uint32_t>(abi::Track::kFirstNvtxDomain);

// An arena whose blocks are mapped when the first string reaches them.
std::atomic<char*> blocks[kBlocks];
std::atomic<size_t> arena_used;
std::atomic<NvtxString*> buckets[kBuckets];
std::atomic<uint32_t> domains;

// Strings are never freed, so a job that registers a new one for each request must be stopped
// early. XLA has a title for each instruction of each program, and so needs far more room.
struct StringBudget {
  size_t limit_bytes;
  NvtxString overflow;  // Stands for each string that comes too late.
  std::atomic<size_t> used_bytes;
};
constinit StringBudget job_budget{
    4 << 20,
    {.text = "(the job registered more than 4 MiB of NVTX strings)", .track = kFirstDomainTrack}};
constinit StringBudget xla_budget{
    60 << 20,
    {.text = "(XLA registered more than 60 MiB of NVTX strings)", .track = kFirstDomainTrack}};

std::atomic<NvtxString*>& BucketOf(uint64_t key) { return buckets[key % kBuckets]; }

// Null when the arena is full.
char* TakeFromArena(size_t size) {
  static_assert(sizeof(NvtxString) + abi::Padded(abi::kMaxNameBytes + 1) <= kBlockBytes / 2);
  size_t at = 0;
  do {
    at = arena_used.fetch_add(size);
  } while (at % kBlockBytes + size > kBlockBytes);
  if (at / kBlockBytes >= kBlocks) return nullptr;
  std::atomic<char*>& block = blocks[at / kBlockBytes];
  if (block == nullptr) {
    const KeepErrno keep_errno;
    char* none = nullptr;
    auto* fresh = static_cast<char*>(MapPrivate(kBlockBytes));
    if (fresh == nullptr) return nullptr;
    if (!block.compare_exchange_strong(none, fresh)) munmap(fresh, kBlockBytes);
  }
  return block + at % kBlockBytes;
}

std::string_view Clamped(std::string_view text) {
  return {text.data(), std::min<size_t>(text.size(), abi::kMaxNameBytes)};
}

NvtxString& AddString(NvtxStringKind kind, uint64_t key, std::string_view text) {
  StringBudget& budget = kind == NvtxStringKind::kXlaTitle ? xla_budget : job_budget;
  const size_t size = sizeof(NvtxString) + abi::Padded(text.size() + 1);
  char* place = (budget.used_bytes += size) <= budget.limit_bytes ? TakeFromArena(size) : nullptr;
  if (place == nullptr) return budget.overflow;
  char* copy = place + sizeof(NvtxString);
  std::copy(text.begin(), text.end(), copy);
  auto* entry = new (place) NvtxString{copy, 0, key, BucketOf(key).load(), kind};
  if (kind == NvtxStringKind::kDomain) {
    entry->track = kFirstDomainTrack + domains++ % (abi::kTracks - kFirstDomainTrack);
  }
  while (!BucketOf(key).compare_exchange_weak(entry->next, entry)) {
  }
  return *entry;
}

}  // namespace

NvtxString& RegisterNvtxString(NvtxStringKind kind, std::string_view text) {
  text = Clamped(text);
  const uint64_t key = HashOf(text);
  for (NvtxString* entry = BucketOf(key); entry != nullptr; entry = entry->next) {
    if (entry->key == key && entry->kind == kind && entry->text == text) return *entry;
  }
  return AddString(kind, key, text);
}

void NameNvtxCategory(uint64_t key, std::string_view text) {
  text = Clamped(text);
  const NvtxString* known = FindNvtxCategory(key);
  if (known == nullptr || known->text != text) AddString(NvtxStringKind::kCategory, key, text);
}

const NvtxString* FindNvtxCategory(uint64_t key) {
  for (const NvtxString* entry = BucketOf(key); entry != nullptr; entry = entry->next) {
    if (entry->key == key && entry->kind == NvtxStringKind::kCategory) return entry;
  }
  return nullptr;
}

NarrowText::NarrowText(const wchar_t* wide) {
  constexpr size_t kLongestCharacter = 4;
  const size_t length = wide == nullptr ? 0 : wcsnlen(wide, abi::kMaxNameBytes);
  if (length * kLongestCharacter > capacity_) {
    const KeepErrno keep_errno;
    if (void* memory = MapPrivate(length * kLongestCharacter)) {
      data_ = static_cast<char*>(memory);
      capacity_ = length * kLongestCharacter;
    }
  }
  for (size_t i = 0; i < length && size_ + kLongestCharacter <= capacity_; ++i) {
    const uint32_t code = static_cast<uint32_t>(wide[i]) > 0x10ffff ? 0xfffd : wide[i];
    const int tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    constexpr uint8_t kLeads[] = {0x00, 0xc0, 0xe0, 0xf0};
    data_[size_++] = static_cast<char>(kLeads[tail] | code >> 6 * tail);
    for (int left = tail - 1; left >= 0; --left) {
      data_[size_++] = static_cast<char>(0x80 | (code >> 6 * left & 0x3f));
    }
  }
}

NarrowText::~NarrowText() {
  if (data_ != short_text_) munmap(data_, capacity_);
}

}  // namespace planetrace::agent
