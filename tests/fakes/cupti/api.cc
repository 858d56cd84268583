// The stand-in libcupti's exported functions, but for those of the scoped API.

#include <cupti.h>
#include <unistd.h>

#include <cstring>

#include "tests/fakes/cupti/config.h"
#include "tests/fakes/cupti/entry.h"
#include "tests/fakes/cupti/names.h"
#include "tests/fakes/cupti/records.h"
#include "tests/fakes/cupti/tracer.h"
#include "tests/fakes/knobs.h"

namespace fakes::cupti {
namespace {

Client& Global() { return State().all_clients[0]; }

// Attach, for the global API, which is gone once the process has used the scoped one.
CUptiResult AttachGlobally(const char* function, int64_t argument = 0, int since_release = 0) {
  if (const CUptiResult error = Attach(function, argument, since_release)) return error;
  return State().used_scoped_api ? CUPTI_ERROR_NOT_COMPATIBLE : CUPTI_SUCCESS;
}

CUptiResult Subscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void* data,
                      Policy wanted) {
  if (handle == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  if (wanted == Policy::kShared && NumberKnob("FAKE_CUDA_DRIVER_VERSION", 13000) < 13030) {
    return CUPTI_ERROR_NOT_SUPPORTED;
  }
  Policy decided = Policy::kUndecided;
  const bool agrees = State().policy.compare_exchange_strong(decided, wanted) || decided == wanted;
  auto* subscriber = new Subscriber{.callback = callback, .user_data = data};
  for (Client& client : State().all_clients) {
    Subscriber* none = nullptr;
    if (GetConfig().held || !agrees) break;
    if (client.subscriber.compare_exchange_strong(none, subscriber)) {
      ++State().sessions;
      *handle = reinterpret_cast<CUpti_SubscriberHandle>(subscriber);
      return CUPTI_SUCCESS;
    }
    if (wanted == Policy::kAlone) break;
  }
  delete subscriber;
  return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
}

// Null unless the handle is a current subscriber's and this release has the domain.
Switches* FindDomain(CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
  auto* subscriber = reinterpret_cast<Subscriber*>(handle);
  if (FindClient(handle) == nullptr) return nullptr;
  if (domain == CUPTI_CB_DOMAIN_INVALID || domain >= CUPTI_CB_DOMAIN_SIZE) return nullptr;
  if (domain == CUPTI_CB_DOMAIN_STATE && GetConfig().release == 1201) return nullptr;
  return &subscriber->enabled[domain];
}

// Checks the arguments, and sets `size` to that of the attribute.
CUptiResult CheckAttribute(CUpti_ActivityAttribute attribute, size_t* size, const void* value) {
  const bool per_thread = attribute == CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER;
  if (size == nullptr || value == nullptr || attribute >= State().attributes.size() ||
      (per_thread && GetConfig().release < 1203)) {
    return CUPTI_ERROR_INVALID_PARAMETER;
  }
  const bool is_flag = per_thread || attribute == CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER ||
                       attribute == CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED;
  const size_t needed = is_flag ? sizeof(uint8_t) : sizeof(size_t);
  if (*size < needed) return CUPTI_ERROR_PARAMETER_SIZE_NOT_SUFFICIENT;
  *size = needed;
  return CUPTI_SUCCESS;
}

CUptiResult FindStreamId(CUcontext context, CUstream handle, uint32_t* id) {
  if (id == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  const auto* owner = reinterpret_cast<const Context*>(context);
  for (const Stream* stream : FindDriver()->Streams()) {
    if (owner != nullptr && stream->context != owner) continue;
    const bool matches = handle == nullptr ? owner != nullptr && stream->id == owner->null_stream_id
                                           : stream == reinterpret_cast<const Stream*>(handle);
    if (!matches) continue;
    *id = stream->id;
    return CUPTI_SUCCESS;
  }
  return CUPTI_ERROR_INVALID_STREAM;
}

}  // namespace

// C linkage makes these the functions that cupti.h declares, whatever the namespace.
extern "C" {

CUptiResult cuptiGetVersion(uint32_t* version) {
  if (const CUptiResult error = Enter(__func__)) return error;
  if (version == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  *version = GetConfig().api_version;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  if (const CUptiResult error = Enter(__func__, result)) return error;
  if (text == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  const char* name = ResultName(result);
  *text = name == nullptr ? "<unknown>" : name;
  return name == nullptr ? CUPTI_ERROR_INVALID_PARAMETER : CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t* time_ns) {
  if (const CUptiResult error = Enter(__func__)) return error;
  if (time_ns == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  if (State().used_scoped_api) return CUPTI_ERROR_NOT_COMPATIBLE;
  *time_ns = Reported(NowNs());
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  if (const CUptiResult error = Enter(__func__, id)) return error;
  if (name == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  *name = nullptr;
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) *name = DriverCallName(id);
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) *name = RuntimeCallName(id);
  return *name == nullptr ? CUPTI_ERROR_INVALID_PARAMETER : CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                           void* data) {
  if (const CUptiResult error = Attach(__func__)) return error;
  return Subscribe(handle, callback, data, Policy::kAlone);
}

CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                              void* data, CUpti_SubscriberParams* params) {
  if (const CUptiResult error = Attach(__func__, 0, 1300)) return error;
  // 13.2 added a byte that allows other subscribers, and padding.
  constexpr size_t kAllowsOthersAt = 32;
  const size_t size = params == nullptr ? 0 : params->structSize;
  if (size > (GetConfig().release >= 1302 ? 40 : 32)) return CUPTI_ERROR_INVALID_PARAMETER;
  const bool allows_others =
      size > kAllowsOthersAt && reinterpret_cast<uint8_t*>(params)[kAllowsOthersAt] != 0;
  const CUptiResult result =
      Subscribe(handle, callback, data, allows_others ? Policy::kShared : Policy::kAlone);
  if (result != CUPTI_SUCCESS && params != nullptr && params->oldSubscriberName != nullptr) {
    std::snprintf(params->oldSubscriberName, params->oldSubscriberSize, "another profiler");
  }
  return result;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  if (const CUptiResult error = Enter(__func__)) return error;
  Client* client = FindClient(handle);
  if (client == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  if (State().used_scoped_api) client->Reset();
  client->subscriber = nullptr;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain) {
  if (const CUptiResult error = Enter(__func__, Signed(domain, on))) return error;
  Switches* switches = FindDomain(handle, domain);
  if (switches == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  SetAll(*switches, on != 0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (const CUptiResult error = Enter(__func__, Signed(id, on))) return error;
  return SetSwitch(FindDomain(handle, domain), id, on != 0);
}

CUptiResult cuptiFinalize() {
  if (const CUptiResult error = Enter(__func__, Tracer::InExitCallback() ? 1 : 0)) return error;
  const bool in_flight =
      Global().buffers.HoldsAny() || (FindDriver() != nullptr && FindDriver()->Busy());
  if (in_flight && !Tracer::InExitCallback()) {
    Misuse("cuptiFinalize outside an exit callback, with work or buffers in flight");
  }
  if (GetConfig().release >= 1302) Misuse("cuptiFinalize can leave CUPTI 13.2 and later deaf");
  State().Reset();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
  if (const CUptiResult error = AttachGlobally(__func__, type)) return error;
  if (type >= CUPTI_ACTIVITY_THREAD_ID_TYPE_SIZE) return CUPTI_ERROR_NOT_SUPPORTED;
  Global().thread_id_type = type;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType* type) {
  if (const CUptiResult error = AttachGlobally(__func__)) return error;
  if (type == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  *type = Global().thread_id_type;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetStreamId(CUcontext context, CUstream stream, uint32_t* id) {
  if (const CUptiResult error = Attach(__func__)) return error;
  return FindStreamId(context, stream, id);
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t /*per_thread*/,
                               uint32_t* id) {
  if (const CUptiResult error = Attach(__func__)) return error;
  return FindStreamId(context, stream, id);
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  if (const CUptiResult error = AttachGlobally(__func__)) return error;
  if (request == nullptr || complete == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  Global().buffers.Register(request, complete);
  if (GetConfig().foreign_buffer) Global().buffers.AddForeignBuffer();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  if (const CUptiResult error = AttachGlobally(__func__, kind)) return error;
  return SetKind(Global(), kind, true);
}

CUptiResult cuptiActivityEnableAndDump(CUpti_ActivityKind kind) {
  if (const CUptiResult error = AttachGlobally(__func__, kind)) return error;
  if (!FindDriver()->InitFinished()) return CUPTI_ERROR_NOT_INITIALIZED;
  if (const CUptiResult error = SetKind(Global(), kind, true)) return error;
  State().Dump(Global(), kind);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  if (const CUptiResult error = AttachGlobally(__func__, kind)) return error;
  return SetKind(Global(), kind, false);
}

CUptiResult cuptiActivityEnableAllSyncRecords(uint8_t on) {
  return AttachGlobally(__func__, on, 1208);
}

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t on) {
  if (const CUptiResult error = AttachGlobally(__func__, Signed(id, on), 1205)) return error;
  return SetSwitch(&Global().runtime_calls, id, on != 0);
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t on) {
  if (const CUptiResult error = AttachGlobally(__func__, Signed(id, on), 1205)) return error;
  return SetSwitch(&Global().driver_calls, id, on != 0);
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t* size,
                                      void* value) {
  if (const CUptiResult error = Attach(__func__, attribute)) return error;
  if (const CUptiResult error = CheckAttribute(attribute, size, value)) return error;
  uint64_t number = 0;
  std::memcpy(&number, value, *size);
  Log("attribute_value", static_cast<int64_t>(number));
  State().attributes[attribute] = number;
  // The header asks for this one before the callbacks are registered.
  if (attribute == CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER &&
      !Global().buffers.registered()) {
    Global().buffers.set_per_thread(number != 0);
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetAttribute(CUpti_ActivityAttribute attribute, size_t* size,
                                      void* value) {
  if (const CUptiResult error = Attach(__func__, attribute)) return error;
  if (const CUptiResult error = CheckAttribute(attribute, size, value)) return error;
  const uint64_t number = State().attributes[attribute];
  std::memcpy(value, &number, *size);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  if (const CUptiResult error = Attach(__func__, flags)) return error;
  if (State().pid != getpid()) Hang();  // It waits for a thread that fork did not copy.
  CUptiResult result = CUPTI_ERROR_INVALID_OPERATION;
  for (Client& client : State().all_clients) {
    if (!client.buffers.registered()) continue;
    if (client.buffers.HoldsAny())
      Tracer::AddOverhead(client, CUPTI_ACTIVITY_OVERHEAD_CUPTI_BUFFER_FLUSH);
    client.buffers.Flush((flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) != 0);
    result = CUPTI_SUCCESS;
  }
  return result;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  if (record != nullptr && *record == nullptr) Log(__func__);  // Once a buffer, for speed.
  if (const CUptiResult error = Admit(__func__)) return error;
  return State().used_scoped_api ? CUPTI_ERROR_NOT_COMPATIBLE : NextRecord(buffer, used, record);
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t /*stream*/,
                                              size_t* dropped) {
  if (const CUptiResult error = Enter(__func__)) return error;
  if (dropped == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  if (State().used_scoped_api) return CUPTI_ERROR_NOT_COMPATIBLE;
  *dropped = context == nullptr ? Global().buffers.TakeDropped() : 0;
  return CUPTI_SUCCESS;
}

}  // extern "C"

}  // namespace fakes::cupti
