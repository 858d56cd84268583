#include "tracer/torch/libtorch.h"

#include <link.h>

#include "tracer/agent/libraries.h"

namespace planetrace::agent {

Libtorch libtorch;

namespace {

constexpr int kWord = sizeof(int64_t);

struct ProbeFunctions {
  uint64_t (*add_thread_callback)(RecordFunctionCallback);
  void (*construct)(void*, RecordScope);
  void (*destroy)(void*);
  void (*set_async)(void*);
  uint64_t (*thread_id)();
};

// The offset of the first run of words like `pattern` in [from, size), or 0.
template <size_t kWords>
int FindWords(const void* object, int from, int size, const int64_t (&pattern)[kWords]) {
  for (int at = from; at + static_cast<int>(sizeof pattern) <= size; at += kWord) {
    if (memcmp(static_cast<const char*>(object) + at, pattern, sizeof pattern) == 0) return at;
  }
  return 0;
}

// A new RecordFunction is, in this order:
//
//   vtable | callbacks, thread, scope, needs_* | ... | sequence = -1, inputs | ... |
//   forward thread, handle, is_async, debug handle = -1
bool FindRecordFunctionFields(const ProbeFunctions& probe) {
  constexpr int kCallbacksAt = 24;
  constexpr int kThreadAt = 88;
  constexpr int kScopeAt = 96;
  constexpr int kRoom = 4096;
  constexpr int64_t kUnset[] = {-1};

  // It is for this thread alone, which runs no operator.
  const uint64_t callback =
      probe.add_thread_callback({.start = ObserveNothing, .needs_inputs = true, .needs_ids = true});
  alignas(64) char object[kRoom] = {};
  probe.construct(object, RecordScope::kUser);
  const int sequence_at = FindWords(object, kScopeAt + kWord, kRoom, kUnset);
  const int debug_handle_at = FindWords(object, sequence_at + kWord, kRoom, kUnset);
  const int is_async_at = debug_handle_at - kWord;
  const int64_t ours[] = {reinterpret_cast<int64_t>(ObserveNothing), 0};
  bool is_known = FindWords(object, kCallbacksAt, kThreadAt, ours) != 0 &&
                  FieldAt<uint64_t>(object, kThreadAt) == probe.thread_id() &&
                  FieldAt<RecordScope>(object, kScopeAt) == RecordScope::kUser &&
                  object[kScopeAt + 1] == 1 && object[kScopeAt + 3] == 1 && sequence_at != 0 &&
                  debug_handle_at != 0 && object[is_async_at] == 0 &&
                  FieldAt<uint64_t>(object, is_async_at - kWord) != 0;
  probe.set_async(object);
  is_known = is_known && object[is_async_at] == 1;
  probe.destroy(object);
  libtorch.remove_callback(callback);

  libtorch.thread_at = kThreadAt;
  libtorch.scope_at = kScopeAt;
  libtorch.sequence_at = sequence_at;
  libtorch.inputs_at = sequence_at + kWord;
  libtorch.forward_thread_at = is_async_at - 2 * kWord;
  libtorch.is_async_at = is_async_at;
  return is_known;
}

// The undefined tensor has rank 1, five sizes, five strides, an offset and a count, then its type.
void FindTensorFields(void* library) {
  constexpr int64_t kUndefinedShape[] = {1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0};
  Dl_info unused;
  const ElfW(Sym)* symbol = nullptr;
  if (!FindSymbol(library, "_ZN3c1019UndefinedTensorImpl10_singletonE",
                  libtorch.undefined_tensor) ||
      dladdr1(libtorch.undefined_tensor, &unused, (void**)&symbol, RTLD_DL_SYMENT) == 0 ||
      symbol == nullptr) {
    return;
  }
  libtorch.rank_at = FindWords(libtorch.undefined_tensor, kWord, static_cast<int>(symbol->st_size),
                               kUndefinedShape);
  libtorch.dtype_at = libtorch.rank_at + static_cast<int>(sizeof kUndefinedShape);
}

}  // namespace

const char* ProbeLibtorch(void* library) {
  const auto find = [library](const char* name, auto*& symbol) {
    return FindSymbol(library, name, symbol);
  };
  ProbeFunctions probe{};
  if (!find("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE",
            libtorch.add_global_callback) ||
      !find("_ZN2at14removeCallbackEm", libtorch.remove_callback) ||
      !find("_ZNK2at14RecordFunction4nameEv", libtorch.name) ||
      !find("_ZN2at15sequence_number4peekEv", libtorch.next_sequence_number) ||
      !find("_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE",
            probe.add_thread_callback) ||
      !find("_ZN2at14RecordFunctionC1ENS_11RecordScopeE", probe.construct) ||
      !find("_ZN2at14RecordFunctionD1Ev", probe.destroy) ||
      !find("_ZN2at14RecordFunction9_setAsyncEv", probe.set_async) ||
      !find("_ZN2at14RecordFunction15currentThreadIdEv", probe.thread_id) ||
      // It came with the lock that lets a callback be added while operators run.
      dlsym(library, "_ZN2at16getStepCallbacksENS_11RecordScopeE") == nullptr) {
    return "lacks the operator callbacks of PyTorch 2";
  }
  if (!FindRecordFunctionFields(probe)) return "lays out its operator callbacks in an unknown way";
  FindTensorFields(library);
  return nullptr;
}

}  // namespace planetrace::agent
