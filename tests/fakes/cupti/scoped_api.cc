// The functions that CUPTI 13.2 and 13.3 added, which act for one subscriber. Newer headers declare
// them, with types that 13.0's lack. So these have names of their own, and assembler labels.

#include "tests/fakes/cupti/config.h"
#include "tests/fakes/cupti/entry.h"

namespace fakes::cupti {
namespace {

constexpr int kThreadIdTypeAttribute = 21;

template <typename Act>
CUptiResult ForClient(const char* function, int64_t argument, CUpti_SubscriberHandle handle,
                      Act&& act) {
  if (const CUptiResult error = Attach(function, argument, 1303)) return error;
  Client* client = FindClient(handle);
  if (client == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  State().used_scoped_api = true;
  return act(*client);
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SCOPED(name, ...)                                                               \
  CUptiResult Scoped_##name(CUpti_SubscriberHandle handle, __VA_ARGS__) __asm__(#name); \
  CUptiResult Scoped_##name(CUpti_SubscriberHandle handle, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

SCOPED(cuptiActivityGetEnabledKinds, CUpti_ActivityKind* kinds, uint32_t* room, uint32_t* count) {
  if (const CUptiResult error = Attach("cuptiActivityGetEnabledKinds", 0, 1302)) return error;
  *count = 0;
  for (uint32_t kind = 0; kind < CUPTI_ACTIVITY_KIND_COUNT; ++kind) {
    bool is_enabled = false;
    for (const Client& client : State().all_clients) {
      is_enabled |= client.kinds[kind] && (handle == nullptr || &client == FindClient(handle));
    }
    if (is_enabled && (*count)++ < *room) *kinds++ = static_cast<CUpti_ActivityKind>(kind);
  }
  return CUPTI_SUCCESS;
}

SCOPED(cuptiActivityEnable_v2, CUpti_ActivityKind kind, void* /*config*/) {
  return ForClient("cuptiActivityEnable_v2", kind, handle,
                   [&](Client& client) { return SetKind(client, kind, true); });
}

SCOPED(cuptiActivityDisable_v2, CUpti_ActivityKind kind, void* /*config*/) {
  return ForClient("cuptiActivityDisable_v2", kind, handle,
                   [&](Client& client) { return SetKind(client, kind, false); });
}

SCOPED(cuptiActivityEnableAndDump_v2, CUpti_ActivityKind kind, void* /*config*/) {
  return ForClient("cuptiActivityEnableAndDump_v2", kind, handle, [&](Client& client) {
    if (!FindDriver()->InitFinished()) return CUPTI_ERROR_NOT_INITIALIZED;
    State().Dump(client, kind);
    return SetKind(client, kind, true);
  });
}

SCOPED(cuptiActivityEnableRuntimeApi_v2, CUpti_CallbackId id, uint8_t on) {
  return ForClient("cuptiActivityEnableRuntimeApi_v2", Signed(id, on), handle,
                   [&](Client& client) { return SetSwitch(&client.runtime_calls, id, on != 0); });
}

SCOPED(cuptiActivityEnableDriverApi_v2, CUpti_CallbackId id, uint8_t on) {
  return ForClient("cuptiActivityEnableDriverApi_v2", Signed(id, on), handle,
                   [&](Client& client) { return SetSwitch(&client.driver_calls, id, on != 0); });
}

SCOPED(cuptiActivityRegisterCallbacks_v2, ScopedRequest request, ScopedComplete complete) {
  return ForClient("cuptiActivityRegisterCallbacks_v2", 0, handle, [&](Client& client) {
    client.buffers.Register(request, complete);
    return CUPTI_SUCCESS;
  });
}

SCOPED(cuptiActivitySetAttribute_v2, int attribute, size_t* size, void* value) {
  return ForClient("cuptiActivitySetAttribute_v2", attribute, handle, [&](Client& client) {
    if (attribute != kThreadIdTypeAttribute) return CUPTI_SUCCESS;
    if (*size < sizeof(CUpti_ActivityThreadIdType))
      return CUPTI_ERROR_PARAMETER_SIZE_NOT_SUFFICIENT;
    client.thread_id_type = *static_cast<CUpti_ActivityThreadIdType*>(value);
    return CUPTI_SUCCESS;
  });
}

SCOPED(cuptiActivityGetNumDroppedRecords_v2, CUcontext /*context*/, uint32_t /*stream*/,
       size_t* dropped) {
  return ForClient("cuptiActivityGetNumDroppedRecords_v2", 0, handle, [&](Client& client) {
    *dropped = client.buffers.TakeDropped();
    return CUPTI_SUCCESS;
  });
}

SCOPED(cuptiActivityGetNextRecord_v2, uint8_t* buffer, size_t used, CUpti_Activity** record) {
  return FindClient(handle) == nullptr ? CUPTI_ERROR_INVALID_PARAMETER
                                       : NextRecord(buffer, used, record);
}

SCOPED(cuptiGetTimestamp_v2, uint64_t* time_ns) {
  return ForClient("cuptiGetTimestamp_v2", 0, handle, [&](Client& /*client*/) {
    *time_ns = Reported(NowNs());
    return CUPTI_SUCCESS;
  });
}

}  // namespace fakes::cupti
