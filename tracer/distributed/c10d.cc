#include "tracer/distributed/c10d.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "tracer/agent/events.h"
#include "tracer/agent/system.h"
#include "tracer/distributed/gloo_methods.h"
#include "tracer/distributed/open_works.h"
#include "tracer/distributed/redirect.h"
#include "tracer/torch/libtorch.h"

namespace planetrace::agent {
namespace {

using abi::CollectiveEnd;

// Stands for a c10::intrusive_ptr. The empty destructor makes the compiler return it through
// memory, as it does that.
struct IntrusivePointer {
  const void* target;
  ~IntrusivePointer() {}
};

// Every parameter of the methods is a reference or an int, and none has more than five. So one
// signature serves all: a method ignores the words that it does not take.
using GlooMethodFunction = IntrusivePointer(void* backend, void*, void*, void*, void*, void*);

struct WrappedC10d {
  WrappedFunction methods[std::size(kGlooMethods)];
  WrappedFunction next_tag, enqueue, finish_collective, delete_backend;
  WrappedFunction finish_work, finish_work_and_throw, destroy_work, get_backend;
} c10d;

// The innermost method that a thread is in. An exception leaves it behind, out of date.
struct GlooCall {
  const WrappedFunction* method;
  const char* name;
  Payload payload;
  uint64_t sequence;
};
constinit __thread GlooCall gloo_call __attribute__((tls_model("initial-exec"))) = {};
__thread const void* calling_process_group __attribute__((tls_model("initial-exec")));

enum class C10dState { kUntouched, kWrapped, kLeftAlone };
C10dState c10d_state;
std::atomic<const char*> c10d_shortcoming;

int IntArgument(const void* word) { return static_cast<int>(reinterpret_cast<intptr_t>(word)); }

// The nth send to a member pairs with its nth receive from this one, among those of one tag. Only
// the default tag is counted, since a job may use any number of others.
uint64_t NumberTransfer(const GlooOperation& transfer, GlooMethod::Kind kind) {
  TorchGroup* group = transfer.group.Get();
  if (group == nullptr || group->transfer_counts == nullptr || transfer.tag != 0) return 0;
  if (kind == GlooMethod::Kind::kReceiveAny) group->has_received_from_any = true;
  const int peer = transfer.peer.value_or(-1);
  const bool is_send = kind == GlooMethod::Kind::kSend;
  if (peer < 0 || peer >= group->size || (!is_send && group->has_received_from_any)) return 0;
  return ++group->transfer_counts[is_send ? peer : group->size + peer];
}

void OpenTransfer(const GlooMethod& method, const void* backend, std::span<void* const> args,
                  const void* work, int64_t issued_ns) {
  const bool has_peer = method.kind != GlooMethod::Kind::kReceiveAny;
  GlooOperation transfer{.name = method.name,
                         .is_transfer = true,
                         .group = TorchGroupHandle::Of(FindGroupOfGlooBackend(backend)),
                         .payload = gloo_call.payload,
                         .peer = has_peer ? std::optional(IntArgument(args[1])) : std::nullopt,
                         .tag = IntArgument(args[has_peer ? 2 : 1]),
                         .issued_ns = issued_ns};
  transfer.sequence = NumberTransfer(transfer, method.kind);
  OpenWork(work, transfer);
}

__attribute__((noinline)) IntrusivePointer CallGlooMethod(size_t index, const void* caller,
                                                          void* backend,
                                                          std::span<void* const> args) {
  const GlooMethod& method = kGlooMethods[index];
  const bool is_transfer = method.kind != GlooMethod::Kind::kCollective;
  const int64_t issued_ns = is_transfer ? abi::ReadClockNs(CLOCK_MONOTONIC) : 0;
  calling_process_group = nullptr;  // This call is not NCCL's.

  // A method that another calls keeps the name that the job asked for. The return address tells
  // whether the outer one is really running, or has ended by an exception.
  const bool is_nested = gloo_call.method != nullptr && gloo_call.method->Contains(caller);
  const GlooCall outer = is_nested ? gloo_call : GlooCall{};
  gloo_call = {.method = &c10d.methods[index],
               .name = is_nested ? outer.name : method.name,
               .payload = ReadPayload(method.form, args[method.argument])};
  const IntrusivePointer work = c10d.methods[index].As<GlooMethodFunction>()(
      backend, args[0], args[1], args[2], args[3], args[4]);
  if (is_transfer && work.target != nullptr) {
    OpenTransfer(method, backend, args, work.target, issued_ns);
  }
  gloo_call = outer;
  return {work.target};
}

template <size_t kIndex>
IntrusivePointer WrapGlooMethod(void* backend, void* a, void* b, void* c, void* d, void* e) {
  void* const args[] = {a, b, c, d, e};
  return CallGlooMethod(kIndex, __builtin_return_address(0), backend, args);
}

// Members must agree on a collective's tag for it to work at all. Counted from 1, it is also the
// `collective_seq_id` of PyTorch's flight recorder.
uint32_t WrapNextTag(void* backend) {
  const uint32_t tag = c10d.next_tag.As<decltype(WrapNextTag)>()(backend);
  gloo_call.sequence = uint64_t{tag} + 1;
  return tag;
}

// The work is opened first, since a worker may finish it before `enqueue` returns.
void WrapEnqueue(void* backend, IntrusivePointer* work) {
  TorchGroup* group = FindGroupOfGlooBackend(backend);
  const uint64_t sequence = std::exchange(gloo_call.sequence, 0);
  if (group != nullptr && sequence != 0) group->last_entered = sequence;
  OpenWork(work->target, {.name = gloo_call.name != nullptr ? gloo_call.name : "collective",
                          .group = TorchGroupHandle::Of(group),
                          .sequence = sequence,
                          .payload = gloo_call.payload,
                          .issued_ns = abi::ReadClockNs(CLOCK_MONOTONIC)});
  c10d.enqueue.As<decltype(WrapEnqueue)>()(backend, work);
}

// The work is closed first, since the real function wakes those who wait and runs their callbacks.
void WrapFinishCollective(void* work) {
  CloseWork(work, CollectiveEnd::kFinished);
  c10d.finish_collective.As<decltype(WrapFinishCollective)>()(work);
}

// Transfers end here, and collectives that have failed. `exception` points to a
// std::exception_ptr, which is null if all went well.
template <WrappedFunction WrappedC10d::*kWrapped>
void WrapFinishWork(void* work, void** exception) {
  CloseWork(work, *exception == nullptr ? CollectiveEnd::kFinished : CollectiveEnd::kAborted);
  (c10d.*kWrapped).As<void(void*, void**)>()(work, exception);
}

// A send or receive that the job never waits for ends at no known time.
void WrapDestroyWork(void* work) {
  CloseWork(work, CollectiveEnd::kUntimed);
  c10d.destroy_work.As<decltype(WrapDestroyWork)>()(work);
}

// Another backend may get the same address.
void WrapDeleteBackend(void* backend) {
  if (TorchGroup* group = FindGroupOfGlooBackend(backend)) group->gloo_backend = nullptr;
  c10d.delete_backend.As<decltype(WrapDeleteBackend)>()(backend);
}

// Between captures the plugin hears of no calls, and would later take the group for another call's.
IntrusivePointer WrapGetBackend(void* process_group, int8_t device_type) {
  calling_process_group = Recording(Source::kNccl) ? process_group : nullptr;
  return c10d.get_backend.As<decltype(WrapGetBackend)>()(process_group, device_type);
}

template <size_t... kIndex>
RedirectResult RedirectC10d(void* library, std::index_sequence<kIndex...> /*methods*/) {
  const auto wrap = [](std::string_view symbol, auto* wrapper, WrappedFunction& wrapped,
                       bool is_required) {
    return Redirection{symbol, reinterpret_cast<void*>(wrapper), &wrapped, is_required};
  };
  const Redirection redirections[] = {
      wrap("_ZN4c10d16ProcessGroupGloo7nextTagEv", WrapNextTag, c10d.next_tag, true),
      wrap("_ZN4c10d16ProcessGroupGloo7enqueueEN3c1013intrusive_ptrINS0_9AsyncWorkE", WrapEnqueue,
           c10d.enqueue, true),
      wrap("_ZN4c10d16ProcessGroupGloo9AsyncWork14finishWorkGlooEv", WrapFinishCollective,
           c10d.finish_collective, true),
      wrap("_ZN4c10d16ProcessGroupGlooD0Ev", WrapDeleteBackend, c10d.delete_backend, true),
      wrap("_ZN4c10d4Work6finishENSt15__exception_ptr13exception_ptrE",
           WrapFinishWork<&WrappedC10d::finish_work>, c10d.finish_work, true),
      // Newer releases no longer call this one.
      wrap("_ZN4c10d4Work14finishAndThrowENSt15__exception_ptr13exception_ptrE",
           WrapFinishWork<&WrappedC10d::finish_work_and_throw>, c10d.finish_work_and_throw, false),
      wrap("_ZN4c10d4WorkD2Ev", WrapDestroyWork, c10d.destroy_work, true),
      wrap("_ZN4c10d12ProcessGroup10getBackendEN3c1010DeviceTypeE", WrapGetBackend,
           c10d.get_backend, false),
      wrap(kGlooMethods[kIndex].symbol, WrapGlooMethod<kIndex>, c10d.methods[kIndex], false)...};
  return RedirectCalls(library, "_ZN4c10d", redirections);
}

// Returns whether it did, and leaves what is amiss in `c10d_shortcoming`.
bool TryToWrapC10d() {
  const char* setting = getenv("PLANETRACE_DISTRIBUTED");
  if (setting != nullptr && strcmp(setting, "0") == 0) {
    c10d_shortcoming = "no collectives of gloo, since the job has PLANETRACE_DISTRIBUTED=0";
    return false;
  }
  void* library = OpenLoadedLibrary(kTorchLibrary);
  if (library != nullptr && !PrepareToReadPayloads(library)) {
    c10d_shortcoming =
        "collectives of gloo have no size or type, since this PyTorch lays out its tensors in an "
        "unknown way: use PyTorch 2.1 to 2.16";
  }
  const RedirectResult result =
      library == nullptr
          ? RedirectResult::kLacksRequiredCall
          : RedirectC10d(library, std::make_index_sequence<std::size(kGlooMethods)>());
  if (result == RedirectResult::kLacksRequiredCall) {
    c10d_shortcoming =
        "no collectives of gloo, since this PyTorch lacks it or calls it in an unknown way: use "
        "PyTorch 2.1 to 2.16, or --torch";
  } else if (result == RedirectResult::kReadOnly) {
    c10d_shortcoming =
        "no collectives of gloo, since the job may not call mprotect on PyTorch's library: use "
        "--torch";
  }
  return result == RedirectResult::kDone;
}

}  // namespace

bool WrapC10d() {
  if (c10d_state == C10dState::kUntouched) {
    c10d_state = TryToWrapC10d() ? C10dState::kWrapped : C10dState::kLeftAlone;
  }
  if (c10d_state != C10dState::kWrapped) return false;
  if (!PrepareToFollowWorks()) {
    c10d_shortcoming = "collectives of gloo are missing, since the job had no memory left";
  }
  return true;
}

const char* C10dShortcoming() { return c10d_shortcoming; }

TorchGroup* TakeCallingTorchGroup() {
  const void* process_group = std::exchange(calling_process_group, nullptr);
  return process_group == nullptr ? nullptr : FindTorchGroup(process_group);
}

}  // namespace planetrace::agent
