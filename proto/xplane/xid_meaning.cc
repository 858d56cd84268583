#include "proto/xplane/xid_meaning.h"

#include <utility>

#include "proto/xplane/faults.h"

namespace planetrace {
namespace {

// Those that are met in data centres. NVIDIA's "Xid Errors" has them all.
constexpr std::pair<uint32_t, XidMeaning> kXidMeanings[] = {
    {13, {"a kernel raised an exception, as for an address out of range", fault::kFromProgram}},
    {31, {"a kernel or a copy used an invalid address", fault::kFromProgram}},
    {32, {"commands were corrupted on their way over PCIe", fault::kFromHardware}},
    {38, {"the driver's firmware failed", fault::kFromHardware}},
    {43, {"a program's work was stopped after a fault of its own", fault::kFromProgram}},
    {45, {"a program's work was removed, after an earlier error or a kill", fault::kFromUnknown}},
    {48, {"memory had an error that ECC cannot correct", fault::kFromHardware}},
    {61, {"an internal microcontroller met a breakpoint", fault::kFromHardware}},
    {62, {"an internal microcontroller halted", fault::kFromHardware}},
    {63, {"faulty memory was marked to be retired or remapped", fault::kFromHardware}},
    {64, {"faulty memory could not be retired or remapped", fault::kFromHardware}},
    {68, {"the video decoder raised an exception", fault::kFromUnknown}},
    {69, {"the graphics engine was given an invalid command", fault::kFromUnknown}},
    {74, {"an NVLink failed", fault::kFromHardware}},
    {79, {"the GPU fell off the bus", fault::kFromHardware}},
    {92, {"ECC is correcting errors at a high rate", fault::kFromHardware}},
    {94, {"a memory error was contained to one program", fault::kFromHardware}},
    {95, {"a memory error was not contained, and affects all programs", fault::kFromHardware}},
    {109, {"a context switch timed out", fault::kFromUnknown}},
    {119, {"the GPU's system processor did not answer in time", fault::kFromHardware}},
    {120, {"the GPU's system processor failed", fault::kFromHardware}},
    {121, {"the link to the CPU had an error that was corrected", fault::kFromHardware}},
    {140, {"the GPU could not recover from a memory error", fault::kFromHardware}},
    {143, {"the GPU failed to start", fault::kFromHardware}},
    {154, {"the GPU needs a reset or other recovery, after an earlier error", fault::kFromUnknown}},
};

}  // namespace

XidMeaning MeaningOfXid(uint32_t xid) {
  for (const auto& [number, meaning] : kXidMeanings) {
    if (number == xid) return meaning;
  }
  // One for each unit of a fifth-generation link.
  if (xid >= 144 && xid <= 150) return {"an NVLink had an error", fault::kFromHardware};
  return {"see NVIDIA's list of Xid errors", fault::kFromUnknown};
}

bool XidCastsDoubtOnGpu(uint32_t xid) {
  constexpr uint32_t kWorkRemoved = 45;  // If an error led to it, that has an Xid of its own.
  return xid != kWorkRemoved && MeaningOfXid(xid).origin != fault::kFromProgram;
}

}  // namespace planetrace
