// Fills the function table of each library that embeds NVTX.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>

#include <cstdlib>
#include <initializer_list>

#include "tracer/agent/events.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/names.h"
#include "tracer/cuda/driver.h"
#include "tracer/nvtx/strings.h"

namespace planetrace::agent {
namespace {

// What NVTX answers with no tool attached. Depths are not kept while there is no buffer.
constexpr int kUntracked = NVTX_NO_PUSH_POP_TRACKING;

using Attributes = const nvtxEventAttributes_t*;
using Domain = const NvtxString*;  // Null for the default one.

enum class Action { kMark, kPush, kStart };

std::string_view ViewOf(const char* text) { return text == nullptr ? "" : text; }

// Calls `use` with the text, narrow or wide.
template <typename Use>
auto WithText(const char* text, Use&& use) {
  return use(ViewOf(text));
}
template <typename Use>
auto WithText(const wchar_t* text, Use&& use) {
  return use(NarrowText(text).view());
}

Track TrackOf(Domain domain) {
  return domain == nullptr ? Track::kNvtx : static_cast<Track>(domain->track);
}

uint64_t CategoryKey(Domain domain, uint32_t category) {
  return (domain == nullptr ? 0 : domain->key << 32) | category;
}

uint64_t Act(Action action, Track track, const Name& name, Args args) {
  if (action == Action::kStart) return StartRange(track, name, args);
  if (action == Action::kPush) return Begin(track, name, args);
  Emit(abi::RecordType::kInstant, track, name, 0, args);
  return 0;
}

uint64_t Skip(Action action, Track track) {
  if (action == Action::kPush) BeginUnrecorded(track);
  return 0;
}

bool ReadPayload(const nvtxEventAttributes_t& event, planetrace_arg& arg) {
  const auto real = [&arg](double value) {
    arg = {"payload", PLANETRACE_ARG_DOUBLE, 0, {.as_double = value}};
  };
  switch (event.payloadType) {
    case NVTX_PAYLOAD_TYPE_UNSIGNED_INT64:
      arg = UintArg("payload", event.payload.ullValue);
      return true;
    case NVTX_PAYLOAD_TYPE_UNSIGNED_INT32:
      arg = UintArg("payload", event.payload.uiValue);
      return true;
    case NVTX_PAYLOAD_TYPE_INT64:
      arg = IntArg("payload", event.payload.llValue);
      return true;
    case NVTX_PAYLOAD_TYPE_INT32:
      arg = IntArg("payload", event.payload.iValue);
      return true;
    case NVTX_PAYLOAD_TYPE_DOUBLE:
      real(event.payload.dValue);
      return true;
    case NVTX_PAYLOAD_TYPE_FLOAT:
      real(event.payload.fValue);
      return true;
    default:
      return false;
  }
}

bool WantsNvtx() { return WantsEvent() && active.has_nvtx.load(std::memory_order_relaxed); }

uint64_t ActOnAttributes(Action action, Domain domain, Attributes given) {
  if (!WantsNvtx()) return Skip(action, TrackOf(domain));
  const nvtxEventAttributes_t none{};
  const nvtxEventAttributes_t& event = given != nullptr ? *given : none;
  planetrace_arg list[3];
  size_t count = 0;
  if (domain != nullptr) list[count++] = TextArg("domain", domain->text);
  if (event.category != 0) {
    const NvtxString* named = FindNvtxCategory(CategoryKey(domain, event.category));
    list[count++] =
        named != nullptr ? TextArg("category", named->text) : IntArg("category", event.category);
  }
  if (ReadPayload(event, list[count])) ++count;

  const auto act = [&](const Name& name) {
    return Act(action, TrackOf(domain), name, {list, count});
  };
  const auto act_on_text = [&](std::string_view text) { return act(Name::Copied(text)); };
  if (event.messageType == NVTX_MESSAGE_TYPE_ASCII) {
    return WithText(event.message.ascii, act_on_text);
  }
  if (event.messageType == NVTX_MESSAGE_TYPE_UNICODE) {
    return WithText(event.message.unicode, act_on_text);
  }
  if (event.messageType == NVTX_MESSAGE_TYPE_REGISTERED && event.message.registered != nullptr) {
    auto& string = *reinterpret_cast<NvtxString*>(event.message.registered);
    return act(Name::Cached(string.text, string.cache));
  }
  return act(Name::Copied("(no message)"));
}

template <Action kAction, typename Character>
__attribute__((noinline)) uint64_t ActOnText(const Character* text) {
  if (!WantsNvtx()) return Skip(kAction, Track::kNvtx);
  return WithText(text, [](std::string_view name) {
    return Act(kAction, Track::kNvtx, Name::Copied(name), {});
  });
}

// A buffer can outlast its captures, and pushes and pops must stay paired in between. Otherwise a
// push that was recorded would never end, or would end at another's pop.
bool HasBuffer() { return active.epoch.load(std::memory_order_relaxed) != 0; }

// A forked child starts its agent at its first event.
bool HasOrMayGetBuffer() {
  const uint32_t epoch = active.epoch.load(std::memory_order_relaxed);
  return (epoch | static_cast<uint32_t>(restart_is_due.load(std::memory_order_relaxed))) != 0;
}

template <typename Character>
void MarkText(const Character* text) {
  ActOnText<Action::kMark>(text);
}
template <typename Character>
int PushText(const Character* text) {
  if (HasOrMayGetBuffer()) [[unlikely]] {
    ActOnText<Action::kPush>(text);
  }
  return kUntracked;
}

void MarkIn(Domain domain, Attributes event) { ActOnAttributes(Action::kMark, domain, event); }
void MarkEvent(Attributes event) { MarkIn(nullptr, event); }

uint64_t StartIn(Domain domain, Attributes event) {
  return ActOnAttributes(Action::kStart, domain, event);
}
uint64_t StartEvent(Attributes event) { return StartIn(nullptr, event); }
void EndIn(Domain /*domain*/, uint64_t range) { EndRange(range); }

int PushIn(Domain domain, Attributes event) {
  if (HasOrMayGetBuffer()) [[unlikely]] {
    ActOnAttributes(Action::kPush, domain, event);
  }
  return kUntracked;
}
int PushEvent(Attributes event) { return PushIn(nullptr, event); }

int PopIn(Domain domain) {
  if (HasBuffer()) [[unlikely]] {
    PopQuickly(TrackOf(domain));
  }
  return kUntracked;
}
int PopDefault() { return PopIn(nullptr); }

template <typename Character>
void NameCategoryIn(Domain domain, uint32_t category, const Character* text) {
  WithText(text,
           [&](std::string_view name) { NameNvtxCategory(CategoryKey(domain, category), name); });
}
template <typename Character>
void NameCategory(uint32_t category, const Character* text) {
  NameCategoryIn(nullptr, category, text);
}

template <typename Character>
void NameOsThread(uint32_t thread_id, const Character* text) {
  WithText(text, [&](std::string_view name) { NameThread(thread_id, name); });
}

// The handle is looked up now, since by the time of a capture the stream may be destroyed.
template <typename Character>
void NameCudaStream(void* stream, const Character* text) {
  uint32_t id = 0;
  if (!FindStreamId(stream, id)) return;
  WithText(text, [&](std::string_view name) { NameStream(id, name); });
}

// XLA and TensorFlow send their annotations either to this domain or to their own profiler, never
// to both. With no tool attached it is null. Taking it would leave jax.profiler without op names,
// and JAX's profile-guided scheduling without a profile.
constexpr std::string_view kXlaDomain = "TSL";

bool TakesXlaDomain() {
  const char* setting = getenv("PLANETRACE_XLA_OPS");
  return setting != nullptr && strcmp(setting, "1") == 0;
}

template <typename Character>
Domain CreateDomain(const Character* text) {
  return WithText(text, [](std::string_view name) -> Domain {
    if (name == kXlaDomain && !TakesXlaDomain()) return nullptr;
    return &RegisterNvtxString(NvtxStringKind::kDomain, name);
  });
}

// For each instruction XLA registers a title, and dumps of its code and source that are several
// times as large. Only payloads refer to the dumps, and those are not read.
bool IsXlaTitle(std::string_view text) {
  return text.starts_with("Thunk:") || text.starts_with("XlaModule:");
}

template <typename Character>
const NvtxString* RegisterMessage(Domain domain, const Character* text) {
  return WithText(text, [domain](std::string_view message) {
    if (domain == nullptr || domain->text != kXlaDomain) {
      return &RegisterNvtxString(NvtxStringKind::kMessage, message);
    }
    return &RegisterNvtxString(NvtxStringKind::kXlaTitle, IsXlaTitle(message) ? message : "XLA");
  });
}

struct Slot {
  template <typename Function>
  Slot(unsigned slot_id, Function* handler)
      : id(slot_id), function(reinterpret_cast<NvtxFunctionPointer>(handler)) {}
  unsigned id;
  NvtxFunctionPointer function;
};

void Fill(const NvtxExportTableCallbacks& library, NvtxCallbackModule module,
          std::initializer_list<Slot> slots) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (library.GetModuleFunctionTable(module, &table, &size) == 0) return;
  for (const Slot& slot : slots) {
    if (slot.id < size && table[slot.id] != nullptr) *table[slot.id] = slot.function;
  }
}

void FillTables(const NvtxExportTableCallbacks& library) {
  Fill(library, NVTX_CB_MODULE_CORE,
       {{NVTX_CBID_CORE_MarkEx, MarkEvent},
        {NVTX_CBID_CORE_MarkA, MarkText<char>},
        {NVTX_CBID_CORE_MarkW, MarkText<wchar_t>},
        {NVTX_CBID_CORE_RangeStartEx, StartEvent},
        {NVTX_CBID_CORE_RangeStartA, ActOnText<Action::kStart, char>},
        {NVTX_CBID_CORE_RangeStartW, ActOnText<Action::kStart, wchar_t>},
        {NVTX_CBID_CORE_RangeEnd, EndRange},
        {NVTX_CBID_CORE_RangePushEx, PushEvent},
        {NVTX_CBID_CORE_RangePushA, PushText<char>},
        {NVTX_CBID_CORE_RangePushW, PushText<wchar_t>},
        {NVTX_CBID_CORE_RangePop, PopDefault},
        {NVTX_CBID_CORE_NameCategoryA, NameCategory<char>},
        {NVTX_CBID_CORE_NameCategoryW, NameCategory<wchar_t>},
        {NVTX_CBID_CORE_NameOsThreadA, NameOsThread<char>},
        {NVTX_CBID_CORE_NameOsThreadW, NameOsThread<wchar_t>}});
  Fill(library, NVTX_CB_MODULE_CORE2,
       {{NVTX_CBID_CORE2_DomainMarkEx, MarkIn},
        {NVTX_CBID_CORE2_DomainRangeStartEx, StartIn},
        {NVTX_CBID_CORE2_DomainRangeEnd, EndIn},
        {NVTX_CBID_CORE2_DomainRangePushEx, PushIn},
        {NVTX_CBID_CORE2_DomainRangePop, PopIn},
        {NVTX_CBID_CORE2_DomainNameCategoryA, NameCategoryIn<char>},
        {NVTX_CBID_CORE2_DomainNameCategoryW, NameCategoryIn<wchar_t>},
        {NVTX_CBID_CORE2_DomainRegisterStringA, RegisterMessage<char>},
        {NVTX_CBID_CORE2_DomainRegisterStringW, RegisterMessage<wchar_t>},
        {NVTX_CBID_CORE2_DomainCreateA, CreateDomain<char>},
        {NVTX_CBID_CORE2_DomainCreateW, CreateDomain<wchar_t>}});
  Fill(library, NVTX_CB_MODULE_CUDA,
       {{NVTX_CBID_CUDA_NameCuStreamA, NameCudaStream<char>},
        {NVTX_CBID_CUDA_NameCuStreamW, NameCudaStream<wchar_t>}});
  Fill(library, NVTX_CB_MODULE_CUDART,
       {{NVTX_CBID_CUDART_NameCudaStreamA, NameCudaStream<char>},
        {NVTX_CBID_CUDART_NameCudaStreamW, NameCudaStream<wchar_t>}});
}

// Structured payloads are not read, but NCCL ends ordinary ranges through these calls.
void FillPayloadSlots(const nvtxExtModuleSegment_t& segment) {
  using Data = const nvtxPayloadData_t*;
  const Slot slots[] = {
      {NVTX3EXT_CBID_nvtxMarkPayload, +[](Domain in, Data, size_t) { MarkIn(in, nullptr); }},
      {NVTX3EXT_CBID_nvtxRangePushPayload,
       +[](Domain in, Data, size_t) { return PushIn(in, nullptr); }},
      {NVTX3EXT_CBID_nvtxRangePopPayload, +[](Domain in, Data, size_t) { return PopIn(in); }},
      {NVTX3EXT_CBID_nvtxRangeStartPayload,
       +[](Domain in, Data, size_t) { return StartIn(in, nullptr); }},
      {NVTX3EXT_CBID_nvtxRangeEndPayload,
       +[](Domain, uint64_t range, Data, size_t) { EndRange(range); }}};
  for (const Slot& slot : slots) {
    if (slot.id >= segment.slotCount) continue;
    segment.functionSlots[slot.id] = reinterpret_cast<intptr_t>(slot.function);
  }
}

}  // namespace
}  // namespace planetrace::agent

extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  const auto* library =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  if (library == nullptr) return 0;
  planetrace::agent::FillTables(*library);
  planetrace::agent::StartAgent();
  return 1;
}

extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtxExtension(
    nvtxExtModuleInfo_t* extension) {
  if (extension->moduleId == NVTX_EXT_PAYLOAD_MODULEID && extension->segmentsCount > 0) {
    planetrace::agent::FillPayloadSlots(extension->segments[0]);
  }
  return 1;
}
