#include "tests/fakes/cupti/tracer.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>

#include "tests/fakes/cuda/cards.h"
#include "tests/fakes/cupti/config.h"
#include "tests/fakes/cupti/names.h"
#include "tests/fakes/cupti/records.h"

namespace fakes::cupti {
namespace {

thread_local const ApiCall* current_call = nullptr;
thread_local bool in_exit_callback = false;

uint32_t CorrelationId() { return current_call == nullptr ? 0 : current_call->correlation_id; }

bool Traces(const Client& client, const ApiCall& call) {
  return (call.runtime ? client.runtime_calls : client.driver_calls)[call.callback_id];
}

bool Every(uint64_t period, uint64_t count) { return period != 0 && count % period == 0; }

}  // namespace

void Client::Reset() {
  subscriber = nullptr;
  for (std::atomic<bool>& kind : kinds) kind = false;
  SetAll(runtime_calls, false);
  SetAll(driver_calls, false);
  thread_id_type = CUPTI_ACTIVITY_THREAD_ID_TYPE_DEFAULT;
  buffers.Reset();
  buffers.set_per_thread(GetConfig().release >= 1300);
}

uint32_t Client::ThreadId() const {
  thread_local const auto system_id = static_cast<uint32_t>(gettid());
  return thread_id_type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM
             ? system_id
             : static_cast<uint32_t>(pthread_self());
}

void Tracer::Reset() {
  if (Driver* attached = driver) attached->SetTool(nullptr);
  for (Client& client : all_clients) client.Reset();
  last_correlation_id_ = 0;
  const bool per_thread = GetConfig().release >= 1300;
  const uint64_t defaults[] = {3'200'000, 8'388'608, 250, 25'000,     250,       0,
                               3,         3,         1,   per_thread, 16'777'216};
  std::copy(std::begin(defaults), std::end(defaults), attributes.begin());
}

bool Tracer::InExitCallback() { return in_exit_callback; }

template <typename Record>
void Tracer::Add(const Record& record, uint64_t ready_ns) {
  for (Client& client : clients()) {
    if (client.kinds[record.kind]) client.buffers.Add(record, ready_ns);
  }
}

void Tracer::Notify(CUpti_CallbackDomain domain, uint32_t id, const void* data) {
  for (const Client& client : clients()) {
    const Subscriber* listener = client.subscriber;
    if (listener != nullptr && listener->enabled[domain][id]) {
      listener->callback(listener->user_data, domain, id, data);
    }
  }
}

void Tracer::NotifyApi(ApiCall& call, CUpti_ApiCallbackSite site) {
  const auto domain = call.runtime ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API;
  const auto listens = [&](const Client& client) {
    const Subscriber* listener = client.subscriber;
    return listener != nullptr && listener->enabled[domain][call.callback_id];
  };
  if (std::ranges::none_of(clients(), listens)) return;
  Context* context = driver.load()->CurrentContext();
  int result = 0;
  CUpti_CallbackData data = {};
  data.callbackSite = site;
  data.functionName = (call.runtime ? RuntimeCallName : DriverCallName)(call.callback_id);
  data.functionReturnValue = &result;
  data.context = reinterpret_cast<CUcontext>(context);
  data.contextUid = context == nullptr ? 0 : context->id;
  data.correlationData = &call.correlation_data;
  data.correlationId = call.correlation_id;
  in_exit_callback = site == CUPTI_API_EXIT;
  Notify(domain, call.callback_id, &data);
  in_exit_callback = false;
}

// NVIDIA's notes say only that graph launches had wrong ids after the first session, until 13.1
// Update 1. Here they repeat the last right one, or borrow that of the call before.
uint32_t Tracer::CorrelationIdOf(const ApiCall& call) {
  const bool launches_graph =
      call.callback_id == (call.runtime ? uint32_t{CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000}
                                        : uint32_t{CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch});
  if (!launches_graph) return ++last_correlation_id_;
  if (sessions <= 1 || GetConfig().api_version >= 130101) {
    return last_graph_launch_id_ = ++last_correlation_id_;
  }
  return GetConfig().has_borrowed_graph_ids ? last_correlation_id_ : last_graph_launch_id_;
}

void Tracer::OnEnter(ApiCall& call) {
  const Config::Nested nested = GetConfig().nested;
  call.outer = current_call;
  current_call = &call;
  const bool shares_id = call.outer != nullptr && nested != Config::Nested::kOwnId;
  call.correlation_id = shares_id ? call.outer->correlation_id : CorrelationIdOf(call);
  NotifyApi(call, CUPTI_API_ENTER);
  if (call.outer != nullptr && nested == Config::Nested::kHidden) return;
  for (const Client& client : clients()) {
    if (Traces(client, call)) call.start_ns = Reported(NowNs());
  }
}

void Tracer::OnExit(ApiCall& call) {
  for (Client& client : clients()) {
    if (call.start_ns == 0 || !Traces(client, call)) continue;
    CUpti_ActivityAPI record = {};
    record.kind = call.runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER;
    record.cbid = call.callback_id;
    record.start = call.start_ns;
    record.end = Reported(NowNs());
    record.processId = static_cast<uint32_t>(pid);
    record.threadId = client.ThreadId();
    record.correlationId = call.correlation_id;
    client.buffers.Add(record);
  }
  current_call = call.outer;
  NotifyApi(call, CUPTI_API_EXIT);
}

void Tracer::OnWork(const Work& work, const Execution& execution) {
  const auto add = [&](const auto& record) { Add(record, execution.end_ns); };
  switch (work.type) {
    case Work::kKernel:
      for (Client& client : clients()) {
        if (client.kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL]) OnKernel(client, work, execution);
      }
      return;
    case Work::kMemset:
      return add(MemsetRecord(work, execution, CorrelationId()));
    case Work::kPeerCopy:
      return add(PeerRecord(work, execution, CorrelationId()));
    default:
      return add(CopyRecord(work, execution, CorrelationId()));
  }
}

void Tracer::OnKernel(Client& client, const Work& work, Execution execution) {
  Buffers& buffers = client.buffers;
  const Config& config = GetConfig();
  const uint64_t count = ++kernels_;
  const uint64_t ready_ns = execution.end_ns;
  if (count == 1) AddOverhead(client, CUPTI_ACTIVITY_OVERHEAD_CUPTI_INSTRUMENTATION);
  if (Every(config.zero_time_every, count)) execution.start_ns = execution.end_ns = 0;
  if (Every(config.drop_every, count)) {
    buffers.CountDropped();
  } else {
    buffers.Add(KernelRecord(work, execution, CorrelationId()), ready_ns);
  }
  if (Every(config.unknown_every, count)) buffers.Add(kUnknownKind, ready_ns);
  if (count == config.step_after) StepClock();
  if (count == config.steal_after) buffers.Steal();
  if (count == config.fatal_after) FailFatally();
}

void Tracer::FailFatally() {
  Log("fatal_error");
  CUpti_StateData data = {};
  data.notification.result = CUPTI_ERROR_HARDWARE;
  data.notification.message = "simulated fatal error";
  Notify(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &data);
  Reset();
}

void Tracer::OnMemory(const Context& context, bool allocate, uint64_t address, uint64_t bytes) {
  CUpti_ActivityMemory4 record = {};
  record.kind = CUPTI_ACTIVITY_KIND_MEMORY2;
  record.memoryOperationType = allocate ? CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION
                                        : CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE;
  record.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  record.correlationId = CorrelationId();
  record.address = address;
  record.bytes = bytes;
  record.timestamp = Reported(NowNs());
  record.processId = static_cast<uint32_t>(pid);
  record.deviceId = context.device;
  record.contextId = context.id;
  record.streamId = CUPTI_INVALID_STREAM_ID;
  Add(record);
}

void Tracer::OnWait(const Context& context, const Stream* stream, uint64_t start_ns) {
  CUpti_ActivitySynchronization2 record = {};
  record.kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION;
  record.type = stream == nullptr ? CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE
                                  : CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE;
  record.start = Reported(start_ns);
  record.end = Reported(NowNs());
  record.correlationId = CorrelationId();
  record.contextId = context.id;
  record.streamId = stream == nullptr ? UINT32_MAX : stream->id;
  record.cudaEventId = UINT32_MAX;
  Add(record);
  // Whoever asks for waits also gets the events that they may wait for.
  CUpti_ActivityCudaEvent2 event = {};
  event.kind = CUPTI_ACTIVITY_KIND_CUDA_EVENT;
  for (Client& client : clients()) {
    const bool is_walkable =
        GetConfig().real_next_record == nullptr;  // Its size varies by release.
    if (client.kinds[record.kind] && is_walkable) client.buffers.Add(event);
  }
}

void Tracer::AddOverhead(Client& client, CUpti_ActivityOverheadKind kind) {
  if (!client.kinds[CUPTI_ACTIVITY_KIND_OVERHEAD]) return;
  CUpti_ActivityOverhead3 record = {};
  record.kind = CUPTI_ACTIVITY_KIND_OVERHEAD;
  record.overheadKind = kind;
  record.objectKind = CUPTI_ACTIVITY_OBJECT_THREAD;
  record.objectId.pt.processId = static_cast<uint32_t>(getpid());
  record.objectId.pt.threadId = client.ThreadId();
  record.start = Reported(NowNs());
  record.end = Reported(NowNs());
  client.buffers.Add(record);
}

void Tracer::OnInitialized() {
  for (Client& client : clients()) {
    if (client.kinds[CUPTI_ACTIVITY_KIND_DEVICE]) Dump(client, CUPTI_ACTIVITY_KIND_DEVICE);
  }
  const CUpti_ResourceData data = {};
  Notify(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CU_INIT_FINISHED, &data);
}

void Tracer::OnContext(Context& context) {
  if (!GetConfig().lacks_contexts) Add(ContextRecord(context));
  CUpti_ResourceData data = {};
  data.context = reinterpret_cast<CUcontext>(&context);
  Notify(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_CREATED, &data);
}

void Tracer::OnStream(Stream& stream) {
  Add(StreamRecord(stream));
  CUpti_ResourceData data = {};
  data.context = reinterpret_cast<CUcontext>(stream.context);
  data.resourceHandle.stream = reinterpret_cast<CUstream>(&stream);
  Notify(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_STREAM_CREATED, &data);
}

void Tracer::Dump(Client& client, CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_CONTEXT && GetConfig().lacks_contexts) return;
  Buffers& buffers = client.buffers;
  Driver& source = *driver;
  if (kind == CUPTI_ACTIVITY_KIND_DEVICE && source.InitFinished()) {
    const std::vector<int>& visible = source.VisibleCards();
    uint32_t ordinal = 0;
    for (const int card : visible) buffers.Add(DeviceRecord(ordinal++, card, true));
    for (int card = 0; card < CardCount(); ++card) {
      if (std::count(visible.begin(), visible.end(), card) != 0) continue;
      buffers.Add(DeviceRecord(ordinal++, card, false));
    }
  }
  for (const Stream* stream : source.Streams()) {
    if (kind == CUPTI_ACTIVITY_KIND_STREAM) buffers.Add(StreamRecord(*stream));
    if (kind == CUPTI_ACTIVITY_KIND_CONTEXT && stream->id == stream->context->null_stream_id) {
      buffers.Add(ContextRecord(*stream->context));
    }
  }
}

}  // namespace fakes::cupti
