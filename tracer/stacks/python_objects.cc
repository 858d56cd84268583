#include "tracer/stacks/python_objects.h"

#include <algorithm>

namespace planetrace::stacks {
namespace {

// In PyTypeObject (cpython/object.h), and bits of its tp_flags.
constexpr int kTypeBasicSizeAt = 32;
constexpr int kTypeFlagsAt = 168;
constexpr int kTypeDictOffsetAt = 288;
constexpr uint64_t kTypeHasInlineValues = 1 << 2;  // From 3.13.
constexpr uint64_t kTypeHasManagedDict = 1 << 4;   // From 3.11.
constexpr uint64_t kTypeIsString = 1 << 28;

// The dicts that are searched hold a process's modules or its threads.
constexpr size_t kMostDictEntries = 1 << 14;

char* AppendAsUtf8(uint32_t character, char* to) {
  // A file name's bytes that were not UTF-8 are kept as lone surrogates.
  if ((character >= 0xd800 && character < 0xe000) || character > 0x10ffff) character = 0xfffd;
  const int tail = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
  *to++ = static_cast<char>((tail == 0 ? 0 : 0xff80 >> tail) | character >> 6 * tail);
  for (int i = tail - 1; i >= 0; --i) *to++ = static_cast<char>(0x80 | (character >> 6 * i & 0x3f));
  return to;
}

}  // namespace

std::optional<PythonObjects::Text> PythonObjects::FindText(uintptr_t string) const {
  constexpr int kStateAt = 32;
  constexpr size_t kMostLength = 1 << 30;
  char head[kStateAt + 1];
  if (!memory_.Read(string, head, sizeof head)) return std::nullopt;
  if (const uintptr_t type = FieldIn(head, kObjectTypeAt);
      type != runtime_.types.string && (memory_.Get(type + kTypeFlagsAt) & kTypeIsString) == 0) {
    return std::nullopt;
  }
  const auto state = FieldIn<uint8_t>(head, kStateAt);
  const bool is_compact = (state & 0x20) != 0;
  Text text = {.address = string + runtime_.layout.objects.wide_text,
               .length = FieldIn<size_t>(head, kObjectSizeAt),
               .width = static_cast<size_t>(state >> 2 & 7),
               .is_ascii = (state & 0x40) != 0};
  if (text.width == 0 || text.width > sizeof(uint32_t) || text.length > kMostLength) {
    return std::nullopt;
  }
  if (!is_compact) {
    text.address = memory_.Get(text.address);  // A subclass's instance only points to them.
  } else if (text.is_ascii) {
    text.address = string + runtime_.layout.objects.ascii_text;
  }
  return text;
}

std::optional<std::string_view> PythonObjects::ReadText(const Text& text,
                                                        std::span<char> to) const {
  char characters[1024];
  const size_t most_bytes_each = text.is_ascii ? text.width : std::min<size_t>(text.width + 1, 4);
  const size_t kept =
      std::min(text.length, std::min(to.size(), sizeof characters) / most_bytes_each);
  const uintptr_t start = text.address + (text.length - kept) * text.width;
  if (!memory_.Read(start, characters, kept * text.width)) return std::nullopt;
  char* end = to.data();
  for (size_t i = 0; i < kept; ++i) {
    uint32_t character = 0;
    memcpy(&character, characters + i * text.width, text.width);
    if (text.is_ascii && character >= 0x80) return std::nullopt;
    end = AppendAsUtf8(character, end);
  }
  return std::string_view(to.data(), end - to.data());
}

std::optional<std::string_view> PythonObjects::ReadString(uintptr_t string,
                                                          std::span<char> to) const {
  const std::optional<Text> text = FindText(string);
  return text ? ReadText(*text, to) : std::nullopt;
}

// A PyDictKeysObject (internal/pycore_dict.h; in 3.10, Objects/dict-common.h) is a header, a hash
// table of indices, and then the entries.
PythonObjects::Entries PythonObjects::EntriesOfKeys(uintptr_t keys, uintptr_t values) const {
  char head[40];
  if (!memory_.Read(keys, head, sizeof head)) return {};
  Entries entries;
  if (runtime_.layout.minor == 10) {
    const auto slots = FieldIn<size_t>(head, 8);  // dk_size
    const size_t index_bytes = slots <= 0xff ? 1 : slots <= 0xffff ? 2 : 4;
    entries = {.address = keys + 40 + slots * index_bytes,
               .count = FieldIn<size_t>(head, 32),  // dk_nentries
               .have_hashes = true,
               .values = values};
  } else {
    const int log2_index_bytes = FieldIn<uint8_t>(head, 9) % 64;
    // From 3.13, a PyDictValues has a word of counts before its array.
    const bool has_counts = values != 0 && runtime_.layout.minor >= 13;
    entries = {.address = keys + 32 + (size_t{1} << log2_index_bytes),
               .count = FieldIn<size_t>(head, 24),              // dk_nentries
               .have_hashes = FieldIn<uint8_t>(head, 10) == 0,  // dk_kind is DICT_KEYS_GENERAL.
               .values = has_counts ? values + sizeof values : values};
  }
  entries.count = std::min(entries.count, kMostDictEntries);
  return entries;
}

PythonObjects::Entries PythonObjects::EntriesOf(uintptr_t dict) const {
  constexpr int kKeysAt = 32;
  constexpr int kValuesAt = 40;
  char head[kValuesAt + sizeof(uintptr_t)];
  if (!memory_.Read(dict, head, sizeof head) ||
      FieldIn(head, kObjectTypeAt) != runtime_.types.dict) {
    return {};
  }
  return EntriesOfKeys(FieldIn(head, kKeysAt), FieldIn(head, kValuesAt));
}

template <typename Predicate>
uintptr_t PythonObjects::FindValue(const Entries& entries, Predicate matches) const {
  constexpr size_t kEntriesAtOnce = 128;
  const size_t words_each = entries.have_hashes ? 3 : 2;  // The hash, the key and the value.
  const size_t bytes_each = words_each * sizeof(uintptr_t);
  uintptr_t words[kEntriesAtOnce * 3];
  for (size_t first = 0; first < entries.count; first += kEntriesAtOnce) {
    const size_t count = std::min(kEntriesAtOnce, entries.count - first);
    if (!memory_.Read(entries.address + first * bytes_each, words, count * bytes_each)) return 0;
    for (size_t i = 0; i < count; ++i) {
      const uintptr_t* entry = words + i * words_each;
      const uintptr_t key = entry[words_each - 2];
      if (key == 0 || !matches(entries.have_hashes ? entry[0] : 0, key)) continue;
      return entries.values == 0 ? entry[words_each - 1]
                                 : memory_.Get(entries.values + (first + i) * sizeof(uintptr_t));
    }
  }
  return 0;
}

uintptr_t PythonObjects::ValueOf(const Entries& entries, std::string_view key,
                                 uintptr_t& known_key) const {
  if (known_key != 0) {
    const uintptr_t value =
        FindValue(entries, [&](uint64_t /*hash*/, uintptr_t one) { return one == known_key; });
    if (value != 0) return value;
  }
  return FindValue(entries, [&](uint64_t /*hash*/, uintptr_t one) {
    char buffer[32];
    const std::optional<Text> text = FindText(one);
    if (!text || text->length != key.size() || ReadText(*text, buffer) != key) return false;
    known_key = one;
    return true;
  });
}

uintptr_t PythonObjects::ValueOf(const Entries& entries, uint64_t key) const {
  return FindValue(entries, [key](uint64_t hash, uintptr_t /*key*/) { return hash == key; });
}

// From 3.11 an object has a dict only once something has asked for it. Until then it has just the
// values, and its type has the keys (internal/pycore_object.h).
uintptr_t PythonObjects::AttributeOf(uintptr_t object, std::string_view name,
                                     uintptr_t& known_key) const {
  constexpr int kManagedDictBefore = 24;
  constexpr int kValuesBeforeIn311 = 32;
  constexpr size_t kMostAttributes = 256;
  const int minor = runtime_.layout.minor;
  const uintptr_t type = memory_.Get(object + kObjectTypeAt);
  char head[kTypeDictOffsetAt + sizeof(uintptr_t)];
  if (!memory_.Read(type, head, sizeof head)) return 0;
  const auto flags = FieldIn<uint64_t>(head, kTypeFlagsAt);
  const bool is_managed = minor >= 11 && (flags & kTypeHasManagedDict) != 0;
  const uintptr_t dict = memory_.Get(is_managed ? object - kManagedDictBefore
                                                : object + FieldIn(head, kTypeDictOffsetAt));
  uintptr_t values = 0;
  if (is_managed && minor == 11 && dict == 0) {
    values = memory_.Get(object - kValuesBeforeIn311);
  } else if (is_managed && minor == 12 && dict % 2 == 1) {
    values = dict + 1;
  } else if (is_managed && minor >= 13 && dict == 0 && (flags & kTypeHasInlineValues) != 0) {
    values = object + FieldIn(head, kTypeBasicSizeAt);
  }
  Entries entries =
      values == 0 ? EntriesOf(dict)
                  : EntriesOfKeys(memory_.Get(type + runtime_.layout.objects.shared_keys), values);
  entries.count = std::min(entries.count, kMostAttributes);
  return ValueOf(entries, name, known_key);
}

}  // namespace planetrace::stacks
