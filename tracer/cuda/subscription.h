// The agent's place among CUPTI's clients, and the calls that differ between CUPTI's two APIs.
//
// The global API (v1) serves one client at a time. The scoped API (v2, from 13.3) can serve
// several, but a process that has used it can never use the global one again, which would end
// torch.profiler there. So the agent uses the scoped API only where the job has used it, or would.
#pragma once

#include <cupti.h>

#include <span>

namespace planetrace::agent {

// If another client would suffer, or CUPTI refuses, it reports the loss and leaves no subscription.
bool Subscribe(CUpti_CallbackFunc callback);
void Unsubscribe();
CUpti_SubscriberHandle Subscriber();
// Whether other clients can subscribe beside the agent.
bool SubscriptionIsShared();
// Whether the last attempt to subscribe found CUPTI taken.
bool CuptiWasHeldByAnother();
// Whether kernels, copies or calls are being traced, by anyone. Always false before CUPTI 13.2.
bool AnyClientTraces();

// Registers the agent's buffers and asks for Linux's thread ids, or reports the loss.
bool TakeActivitySettings();
void RestoreActivitySettings();

// Asks for no records of these calls. Old releases cannot do that, and only give more events.
void LeaveOutCalls(std::span<const CUpti_CallbackId> runtime,
                   std::span<const CUpti_CallbackId> driver);
// By default CUPTI reports each query of an unfinished event or stream as a wait.
void LeaveOutPolls();

CUptiResult EnableKind(CUpti_ActivityKind kind);
CUptiResult EnableAndDumpKind(CUpti_ActivityKind kind);
CUptiResult DisableKind(CUpti_ActivityKind kind);
CUptiResult NextActivityRecord(uint8_t* buffer, size_t size, CUpti_Activity** record);
CUptiResult TakeDroppedRecordCount(size_t& count);
CUptiResult ReadCuptiClock(uint64_t& time_ns);

}  // namespace planetrace::agent
