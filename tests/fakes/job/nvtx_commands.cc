// Commands that annotate the job through NVIDIA's own NVTX headers.

#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCuda.h>
#include <nvtx3/nvToolsExtCudaRt.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <unistd.h>

#include "tests/fakes/job/command.h"

namespace fakes::job {
namespace {

void NameStream(const Arguments& arguments) {
  auto* stream = reinterpret_cast<CUstream>(FindStream(arguments));
  const char* name = arguments.Word(0).c_str();
  if (arguments.Text("api") == "driver") return nvtxNameCuStreamA(stream, name);
  nvtxNameCudaStreamA(stream, name);
}

void NameThread(const Arguments& arguments) {
  nvtxNameOsThreadA(static_cast<uint32_t>(gettid()), arguments.text().c_str());
}

// XLA sends its annotations to NVTX if a tool gives it this domain, and else to its own profiler.
nvtxDomainHandle_t XlaDomain() {
  static const nvtxDomainHandle_t domain = nvtxDomainCreateA("TSL");
  return domain;
}

// For each instruction: a title, and dumps of its code, its source and the code that it calls.
void CompileWithXla(const Arguments& arguments) {
  for (uint64_t i = 0; XlaDomain() != nullptr && i < arguments.Number(0); ++i) {
    const std::string name = "fusion." + std::to_string(i);
    for (const std::string& text :
         {"Thunk:#name=layer/mul,hlo_op=" + name + "#", name + std::string(400, 'c'),
          "\n" + name + std::string(400, 's'), "\n" + name + std::string(2000, 'f')}) {
      nvtxDomainRegisterStringA(XlaDomain(), text.c_str());
    }
  }
}

// Replies 1 if XLA's own profiler has the annotation.
void PushWithXla(const Arguments& arguments) {
  Reply(XlaDomain() == nullptr ? 1 : 0);
  if (XlaDomain() == nullptr) return;
  nvtxEventAttributes_t event = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  event.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  event.message.registered = nvtxDomainRegisterStringA(XlaDomain(), arguments.text().c_str());
  nvtxDomainRangePushEx(XlaDomain(), &event);
}

void PopWithXla(const Arguments& /*arguments*/) {
  if (XlaDomain() != nullptr) nvtxDomainRangePop(XlaDomain());
}

}  // namespace

Commands NvtxCommands() {
  return {
      {"push", [](const Arguments& a) { nvtxRangePushA(a.text().c_str()); }},
      {"pop", [](const Arguments&) { nvtxRangePop(); }},
      {"push-payload", [](const Arguments&) { nvtxRangePushPayload(nullptr, nullptr, 0); }},
      {"pop-payload", [](const Arguments&) { nvtxRangePopPayload(nullptr, nullptr, 0); }},
      {"mark", [](const Arguments& a) { nvtxMarkA(a.text().c_str()); }},
      {"xla-compile", CompileWithXla},
      {"xla-push", PushWithXla},
      {"xla-pop", PopWithXla},
      {"name-stream", NameStream},
      {"name-thread", NameThread},
  };
}

}  // namespace fakes::job
