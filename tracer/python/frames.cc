#include "tracer/python/frames.h"

#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <ctime>
#include <utility>

#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr int kTypeAt = offsetof(PyObject, type);

char* AppendUtf8(uint32_t character, char* to) {
  // A file name's bytes that were not UTF-8 are kept as lone surrogates.
  if (character >= 0xd800 && character < 0xe000) character = 0xfffd;
  const int tail = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
  *to++ = static_cast<char>((tail == 0 ? 0 : 0xff80 >> tail) | character >> 6 * tail);
  for (int i = tail - 1; i >= 0; --i) *to++ = static_cast<char>(0x80 | (character >> 6 * i & 0x3f));
  return to;
}

bool ReadThroughKernel(const void* from, void* to, size_t size) {
  const iovec local{to, size};
  const iovec remote{const_cast<void*>(from), size};
  return syscall(SYS_process_vm_readv, ThreadId(), &local, 1, &remote, 1, 0) ==
         static_cast<long>(size);
}

}  // namespace

bool FrameReader::Read(const void* from, void* to, size_t size) const {
  if (gil_ == Gil::kHeld) {
    memcpy(to, from, size);
    return true;
  }
  const auto address = reinterpret_cast<uintptr_t>(from);
  const size_t offset = address % Cache::kBlockBytes;
  const uintptr_t block = address - offset;
  if (cache_ == nullptr || block == 0 || offset + size > Cache::kBlockBytes) {
    return ReadThroughKernel(from, to, size);
  }
  const size_t slot = block / Cache::kBlockBytes % Cache::kBlocks;
  if (cache_->addresses[slot] != block) {
    const bool was_read =
        ReadThroughKernel(reinterpret_cast<void*>(block), cache_->blocks[slot], Cache::kBlockBytes);
    cache_->addresses[slot] = was_read ? block : 0;
    if (!was_read) return false;
  }
  memcpy(to, cache_->blocks[slot] + offset, size);
  return true;
}

uint32_t FrameReader::ThreadIdOf(const PyThreadState* thread) const {
  // 3.10 does not keep the id, and 3.11 not across a fork. libc does, in the thread's descriptor,
  // and gives it out inside the id of a clock. It gets a copy, since the thread may have ended.
  alignas(64) char descriptor[1024];
  const void* original = Field(thread, python.layout.pthread);
  clockid_t clock = 0;
  if (original == nullptr || !Read(original, descriptor, sizeof descriptor) ||
      pthread_getcpuclockid(reinterpret_cast<pthread_t>(descriptor), &clock) != 0) {
    return 0;
  }
  return static_cast<uint32_t>(~(clock >> 3));
}

std::optional<std::span<const PyThreadState*>> FrameReader::ListThreads(
    std::span<const PyThreadState*> threads) const {
  PyInterpreterState* interpreter = python.main_interpreter();
  const PyThreadState* thread = python.newest_thread(interpreter);
  size_t count = 0;
  for (const PyThreadState* previous = nullptr; thread != nullptr; previous = threads[count++]) {
    const auto links = Field<PyThreadLinks>(thread, 0);
    if (count == threads.size() || links.previous != previous || links.interpreter != interpreter) {
      return std::nullopt;
    }
    threads[count] = std::exchange(thread, links.next);
  }
  return threads.first(count);
}

const void* FrameReader::ObjectAt(const void* frame, int offset) const {
  // From 3.14 on, the lowest bits of such a pointer say how the reference is counted.
  constexpr uintptr_t kTagBits = 3;
  return reinterpret_cast<void*>(Field<uintptr_t>(frame, offset) & ~kTagBits);
}

const void* FrameReader::CodeOf(const void* frame) const {
  // The values of _frameowner from here on mark where C code has entered the interpreter.
  constexpr char kFirstBookkeepingOwner = 3;
  const PythonLayout& layout = python.layout;
  if (layout.owner != 0 && Field<char>(frame, layout.owner) >= kFirstBookkeepingOwner)
    return nullptr;
  const void* code = ObjectAt(frame, layout.code);
  if (Field(code, kTypeAt) != python.code_type) return nullptr;
  // 3.13 puts a shim under each __init__, which has that name for its file as well as its function.
  return Field(code, layout.file) != Field(code, layout.function) ? code : nullptr;
}

const void* FrameReader::FirstLocalOf(const void* frame) const {
  return ObjectAt(frame, python.layout.locals);
}

std::span<const void*> FrameReader::StackOf(const PyThreadState* thread,
                                            std::span<const void*> codes) const {
  size_t count = 0;
  ForEachFrame(thread, codes.size(), [&](const void* /*frame*/, const void* code) {
    codes[count++] = code;
    return true;
  });
  return codes.first(count);
}

// What does not fit is cut from the start, which says the least.
char* FrameReader::AppendString(const void* string, char* to, const char* end) const {
  constexpr int kLengthAt = 16;
  constexpr int kStateAt = 32;
  const bool is_string = Field(string, kTypeAt) == python.string_type;
  const uint8_t state = is_string ? Field<uint8_t>(string, kStateAt) : 0;
  const size_t width = state >> 2 & 7;
  const bool is_compact = (state & 0x20) != 0;
  const bool is_ascii = (state & 0x40) != 0;
  if (!is_compact || width == 0 || width > sizeof(uint32_t)) return std::fill_n(to, 1, '?');

  const auto length = Field<size_t>(string, kLengthAt);
  const size_t most_bytes_each = is_ascii ? 1 : std::min<size_t>(width + 1, 4);
  const size_t kept = std::min(length, static_cast<size_t>(end - to) / most_bytes_each);
  const char* text = static_cast<const char*>(string) + (length - kept) * width +
                     (is_ascii ? python.layout.ascii_text : python.layout.wide_text);
  if (is_ascii) return Read(text, to, kept) ? to + kept : to;
  FunctionName characters;
  if (!Read(text, characters, kept * width)) return to;
  for (size_t i = 0; i < kept; ++i) {
    uint32_t character = 0;
    memcpy(&character, characters + i * width, width);
    to = AppendUtf8(character, to);
  }
  return to;
}

void FrameReader::NameOf(const void* code, FunctionName& name) const {
  constexpr size_t kMostFileBytes = sizeof name * 3 / 4;
  constexpr size_t kMostLineBytes = 16;
  char* to = AppendString(Field(code, python.layout.file), name, name + kMostFileBytes);
  to += snprintf(to, kMostLineBytes, ":%d ", Field<int>(code, python.layout.first_line));
  *AppendString(Field(code, python.layout.function), to, name + sizeof name - 1) = '\0';
}

}  // namespace planetrace::agent
