// What the stand-in CUPTI's exported functions share.

#ifndef TESTS_FAKES_CUPTI_ENTRY_H_
#define TESTS_FAKES_CUPTI_ENTRY_H_

#include "tests/fakes/cupti/tracer.h"

namespace fakes::cupti {

Tracer& State();
// Null until cuInit has begun.
Driver* FindDriver();
// Null unless the handle is a current subscriber's.
Client* FindClient(CUpti_SubscriberHandle handle);

// What every function does first. Returns the error to fail with, if any.
CUptiResult Admit(const char* function);
// Admit, with a line in the log.
CUptiResult Enter(const char* function, int64_t argument = 0);
// Enter, for the functions that attach CUPTI to the driver.
CUptiResult Attach(const char* function, int64_t argument = 0, int since_release = 0);
// For the log: negative when the call turns `id` off.
int64_t Signed(int64_t id, uint32_t on);

CUptiResult SetSwitch(Switches* switches, uint32_t id, bool on);
CUptiResult SetKind(Client& client, CUpti_ActivityKind kind, bool on);
CUptiResult NextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record);

}  // namespace fakes::cupti

#endif  // TESTS_FAKES_CUPTI_ENTRY_H_
