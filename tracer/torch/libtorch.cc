#include "tracer/torch/libtorch.h"

#include <link.h>

#include "tracer/agent/libraries.h"

namespace planetrace::agent {

Libtorch libtorch;

namespace {

constexpr int kWord = sizeof(int64_t);

// Functions of the library that only the probe calls.
struct ProbeFunctions {
  uint64_t (*add_thread_callback)(RecordFunctionCallback);
  void (*construct)(void* record_function, RecordScope);
  void (*destroy)(void* record_function);
  void (*set_async)(void* record_function);
  uint64_t (*thread_id)();
};

bool FindTorchSymbols(void* library, ProbeFunctions& probe) {
  bool has_all = true;
  const auto find = [&](const char* name, auto*& symbol) {
    has_all = has_all && FindSymbol(library, name, symbol);
  };
  find("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE", libtorch.add_global_callback);
  find("_ZN2at14removeCallbackEm", libtorch.remove_callback);
  find("_ZNK2at14RecordFunction4nameEv", libtorch.name);
  find("_ZN2at15sequence_number4peekEv", libtorch.next_sequence_number);
  find("_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE", probe.add_thread_callback);
  find("_ZN2at14RecordFunctionC1ENS_11RecordScopeE", probe.construct);
  find("_ZN2at14RecordFunctionD1Ev", probe.destroy);
  find("_ZN2at14RecordFunction9_setAsyncEv", probe.set_async);
  find("_ZN2at14RecordFunction15currentThreadIdEv", probe.thread_id);
  // This one is never called. It came in the same change as the lock that makes it safe to add a
  // callback while operators run, so it shows that the library has that lock.
  return has_all && dlsym(library, "_ZN2at16getStepCallbacksENS_11RecordScopeE") != nullptr;
}

// The offset at which the words of `pattern` first appear in the object's bytes [from, size), or 0.
template <size_t kWords>
int FindWords(const void* object, int from, int size, const int64_t (&pattern)[kWords]) {
  for (int at = from; at + static_cast<int>(sizeof pattern) <= size; at += kWord) {
    if (memcmp(static_cast<const char*>(object) + at, pattern, sizeof pattern) == 0) return at;
  }
  return 0;
}

// An at::RecordFunction is laid out like this:
//
//   vtable
//   step_callbacks_     the callbacks' functions, the thread, the scope, and three needs_* flags
//   ...                 fields whose size differs between builds
//   sequence_nr_        -1 in a new object
//   inputs_
//   ...                 likewise
//   fwd_thread_id_
//   handle_             not 0 if a callback needs ids
//   is_async_
//   debug_handle_       -1 in a new object
//
// The first part is the same in all supported releases. The two -1s locate the rest.
constexpr int kCallbacksAt = 24;
constexpr int kThreadAt = 88;
constexpr int kScopeAt = 96;
constexpr int kNeedsInputsAt = kScopeAt + 1;
constexpr int kNeedsIdsAt = kScopeAt + 3;
constexpr int kMostRecordFunctionBytes = 4096;

// Whether the first part holds what the probe has asked for.
bool StepCallbacksLookRight(const char* object, const ProbeFunctions& probe) {
  const int64_t start_and_end[] = {reinterpret_cast<int64_t>(ObserveNothing), 0};
  return FindWords(object, kCallbacksAt, kThreadAt, start_and_end) != 0 &&
         FieldAt<uint64_t>(object, kThreadAt) == probe.thread_id() &&
         FieldAt<RecordScope>(object, kScopeAt) == RecordScope::kUser &&
         object[kNeedsInputsAt] == 1 && object[kNeedsIdsAt] == 1;
}

// Finds the fields of a new RecordFunction, and checks them. False if it is laid out otherwise.
bool LocateFields(char* object, const ProbeFunctions& probe) {
  constexpr int64_t kUnset[] = {-1};
  const int sequence_at = FindWords(object, kScopeAt + kWord, kMostRecordFunctionBytes, kUnset);
  const int debug_handle_at =
      FindWords(object, sequence_at + kWord, kMostRecordFunctionBytes, kUnset);
  if (!StepCallbacksLookRight(object, probe) || sequence_at == 0 || debug_handle_at == 0)
    return false;
  const int is_async_at = debug_handle_at - kWord;
  const int handle_at = is_async_at - kWord;
  if (FieldAt<uint64_t>(object, handle_at) == 0 || object[is_async_at] != 0) return false;
  probe.set_async(object);
  if (object[is_async_at] != 1) return false;

  libtorch.thread_at = kThreadAt;
  libtorch.scope_at = kScopeAt;
  libtorch.sequence_at = sequence_at;
  libtorch.inputs_at = sequence_at + kWord;
  libtorch.forward_thread_at = handle_at - kWord;
  libtorch.is_async_at = is_async_at;
  return true;
}

// Has the library build a RecordFunction, to see where it puts things.
bool FindRecordFunctionFields(const ProbeFunctions& probe) {
  // The constructor fills in little unless there is a callback. This one is for the calling thread
  // alone, which runs no operator.
  const uint64_t callback =
      probe.add_thread_callback({.start = ObserveNothing, .needs_inputs = true, .needs_ids = true});
  alignas(64) char object[kMostRecordFunctionBytes] = {};
  probe.construct(object, RecordScope::kUser);
  const bool is_known = LocateFields(object, probe);
  probe.destroy(object);
  libtorch.remove_callback(callback);
  return is_known;
}

}  // namespace

// The library exports one c10::TensorImpl whose contents are known: that of the undefined tensor.
// Its shape shows where every tensor's is, and the element type comes right after that.
void FindTensorFields(void* library) {
  // clang-format off
  constexpr int64_t kUndefinedShape[] = {
      1,              // The rank.
      0, 0, 0, 0, 0,  // Room for five sizes,
      1, 0, 0, 0, 0,  // and for five strides.
      0,              // storage_offset_
      0};             // numel_
  // clang-format on
  if (!FindSymbol(library, "_ZN3c1019UndefinedTensorImpl10_singletonE", libtorch.undefined_tensor))
    return;
  // The symbol's size keeps the search inside the object.
  Dl_info unused;
  void* entry = nullptr;
  if (dladdr1(libtorch.undefined_tensor, &unused, &entry, RTLD_DL_SYMENT) == 0 || entry == nullptr)
    return;
  const auto size = static_cast<int>(static_cast<const ElfW(Sym)*>(entry)->st_size);
  libtorch.rank_at = FindWords(libtorch.undefined_tensor, kWord, size, kUndefinedShape);
  libtorch.dtype_at = libtorch.rank_at + static_cast<int>(sizeof kUndefinedShape);
}

const char* ProbeLibtorch(void* library) {
  ProbeFunctions probe{};
  if (!FindTorchSymbols(library, probe)) return "lacks the operator callbacks of PyTorch 2";
  if (!FindRecordFunctionFields(probe)) return "lays out its operator callbacks in an unknown way";
  FindTensorFields(library);
  return nullptr;
}

}  // namespace planetrace::agent
