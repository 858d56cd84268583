#include "tracer/sampler/sample_tracer.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <new>

#include "tracer/agent/join_wait.h"
#include "tracer/agent/notes.h"
#include "tracer/agent/system.h"
#include "tracer/sampler/buffer_sink.h"
#include "tracer/sampler/loaded_symbols.h"
#include "tracer/stacks/frame_check.h"
#include "tracer/stacks/proc_file.h"
#include "tracer/stacks/prompt_wake_ups.h"
#include "tracer/stacks/sampler.h"
#include "tracer/stacks/seccomp_probe.h"

namespace planetrace::agent {
namespace {

// A capture's options have one bit, for the first of these that is at least its rate. The highest
// bit of all captures' options is then the rate to run at.
constexpr uint32_t kSampleRatesHz[] = {1, 2, 5, 10, 20, 25, 50, 100, 200, 250, 500, 1000};

constexpr char kLacksMemory[] =
    "stack samples have states but no frames, since the process may not read its own memory "
    "through /proc/self/mem or process_vm_readv: allow that call in its seccomp profile";

// The way in which the process reads its own memory without risking a fault.
class OwnMemory {
 public:
  OwnMemory() {
    if (stacks::SurvivesSystemCall(SYS_process_vm_readv) && CanRead(memory_)) return;
    fd_ = stacks::OpenProcFile(AT_FDCWD, "/proc/thread-self/mem");
    memory_ = stacks::ProcessMemory::Through(fd_ >= 0 ? fd_ : INT_MAX);
  }
  OwnMemory(const OwnMemory&) = delete;
  OwnMemory& operator=(const OwnMemory&) = delete;
  ~OwnMemory() { stacks::CloseProcFile(fd_); }

  stacks::ProcessMemory get() const { return memory_; }
  bool works() const { return CanRead(memory_); }

 private:
  static bool CanRead(const stacks::ProcessMemory& memory) {
    char copy = 0;
    return memory.Read(reinterpret_cast<uintptr_t>(kLacksMemory), &copy, sizeof copy);
  }

  int fd_ = -1;
  stacks::ProcessMemory memory_ = stacks::ProcessMemory::OfThisProcess();
};

// All that one run of the tracer holds.
struct SamplingRun {
  SamplingRun() = default;
  SamplingRun(const SamplingRun&) = delete;
  SamplingRun& operator=(const SamplingRun&) = delete;
  ~SamplingRun() { stacks::CloseProcFile(proc_fd); }

  stacks::SeccompWatch seccomp;  // First, since the rest asks which calls it may make.
  const OwnMemory memory;
  const int proc_fd = stacks::OpenProcFile(AT_FDCWD, "/proc/self");
  const LoadedSymbols symbols{memory.get()};
  stacks::PromptWakeUps wake_ups;
  BufferSink sink;
  stacks::Sampler sampler{memory.get(), proc_fd, getpid(), symbols, sink};
};

// These belong to the tracer's thread.
SamplingRun* sampling_run;
uint32_t sampling_hz;
bool is_sampling;
bool sampler_is_set_up;  // Or has failed to be.
int64_t sampling_started_ns;

uint32_t SampleOptionsOf(const abi::Message& request) {
  const int64_t hz = request.Number(abi::field::kSampleHz);
  uint32_t index = 0;
  while (index + 1 < std::size(kSampleRatesHz) && kSampleRatesHz[index] < hz) ++index;
  return 1U << index;
}

void ConfigureSampling(uint32_t options) {
  sampling_hz = kSampleRatesHz[std::bit_width(options | 1) - 1];
  if (sampling_run != nullptr) sampling_run->sampler.SetRate(sampling_hz);
}

// The thread's table is its own, but `ulimit -n` bounds the numbers in it like the job's. Half is
// left for the files that are open for a moment, and for native stacks.
uint32_t DescriptorsForThreadFiles() {
  constexpr rlim_t kMost = 1024;  // Each costs the kernel a page.
  constexpr rlim_t kReserved = 8;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min((std::max(limit.rlim_cur, kReserved) - kReserved) / 2, kMost);
}

void BeginSamplingRun(void* place) {
  sampling_run = new (place) SamplingRun;
  sampling_run->sampler.SetRate(sampling_hz);
  sampling_run->sampler.LimitDescriptors(DescriptorsForThreadFiles());
  if (!sampling_run->memory.works()) sampling_run->sink.Remark(kLacksMemory);
}

void SetUpSampling() {
  sampler_is_set_up = true;
  void* const place = MapPrivate(sizeof(SamplingRun));
  if (place == nullptr) {
    return ReportLastingLoss(Source::kSamples,
                             "no stack samples, since it is out of memory: raise its `ulimit -v`");
  }
  madvise(place, sizeof(SamplingRun), MADV_DONTFORK);
  BeginSamplingRun(place);
}

void PrepareSampling(int64_t /*timeout_ms*/) {
  is_sampling = sampler_is_set_up = false;
  if (!JobIsWaitingToJoin()) SetUpSampling();
}

// Null unless a capture has started.
stacks::Sampler* ReadySampler() {
  if (!is_sampling) return nullptr;
  if (!sampler_is_set_up) {
    SetUpSampling();
    if (sampling_run != nullptr) sampling_run->sampler.Backdate(sampling_started_ns);
  }
  if (sampling_run == nullptr) return nullptr;
  if (sampling_run->seccomp.HasNewFilter()) {
    sampling_run->~SamplingRun();
    BeginSamplingRun(sampling_run);
  }
  return &sampling_run->sampler;
}

void TakeDueSamples() {
  stacks::Sampler* const sampler = ReadySampler();
  if (sampler == nullptr) return;
  sampler->Tick();
  // An idle job looks the same however late the sampler comes.
  sampling_run->wake_ups.Set(sampler->JobHasRunLately());
}

void TakeSamplesAtEdge() {
  if (stacks::Sampler* sampler = ReadySampler()) sampler->TickAtEdge();
}

int64_t NsUntilSamples() {
  constexpr int64_t kWhilePausedNs = 1'000'000'000;
  constexpr int64_t kShortLifeNs = 25'000'000;
  if (is_sampling && !sampler_is_set_up) {
    const int64_t delay_ns = std::max<int64_t>(kShortLifeNs, 1'000'000'000 / sampling_hz);
    return sampling_started_ns + delay_ns - abi::ReadClockNs(CLOCK_MONOTONIC);
  }
  return is_sampling && sampling_run != nullptr ? sampling_run->sampler.NsUntilTick()
                                                : kWhilePausedNs;
}

// A process that has just started waits for this, and a sample would show only that wait. Many such
// processes end at once, so the sampler is set up only for one that stays.
void StartSampling() {
  is_sampling = true;
  sampling_started_ns = abi::ReadClockNs(CLOCK_MONOTONIC);
  if (sampler_is_set_up || !JobIsWaitingToJoin()) TakeSamplesAtEdge();
}

// A sample stands for the time before it, so only a tick after a window has closed covers its end.
void PauseSampling() {
  TakeSamplesAtEdge();
  is_sampling = false;
}

void StopSampling() {
  PauseSampling();
  if (sampling_run == nullptr) return;
  sampling_run->~SamplingRun();
  munmap(sampling_run, sizeof(SamplingRun));
  sampling_run = nullptr;
}

class SamplingWarnings final : public stacks::RemarkSink {
 public:
  explicit SamplingWarnings(Findings& findings) : findings_(findings) {}

  void Remark(const char* text) override {
    findings_.Add(abi::field::kWarning, "Samples: %s", text);
    is_empty_ = false;
  }
  bool is_empty() const { return is_empty_; }

 private:
  Findings& findings_;
  bool is_empty_ = true;
};

// To map that much as a trial could take the last of it from the job, so this only adds up.
void CheckAddressSpace(SamplingWarnings& warnings) {
  constexpr uint64_t kCaptureBytes = 64 << 20;  // The largest buffer, the sampler and its thread.
  char sizes[128] = "";
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  stacks::ReadProcFile(AT_FDCWD, "/proc/self/statm", std::span(sizes, sizeof sizes - 1));
  if (static_cast<uint64_t>(atoll(sizes)) * getpagesize() + kCaptureBytes <= limit.rlim_cur) return;
  warnings.Remark("it may have too little address space left for a capture: raise its `ulimit -v`");
}

void CheckThreadFiles(SamplingWarnings& warnings) {
  char buffer[256];
  const auto read = [&](const char* path) { return stacks::ReadProcFile(AT_FDCWD, path, buffer); };
  if (read("/proc/self/stat").empty()) return warnings.Remark(stacks::kLacksThreadList);
  if (read("/proc/thread-self/syscall").empty()) warnings.Remark(stacks::kLacksSystemCalls);
  const std::string_view totals = read("/proc/thread-self/schedstat");
  if (totals.empty() || totals == "0 0 0\n") warnings.Remark(stacks::kLacksCoreWaits);
}

void InspectSampling(Findings& findings) {
  SamplingWarnings warnings(findings);
  CheckAddressSpace(warnings);
  CheckThreadFiles(warnings);
  if (const OwnMemory memory; memory.works()) {
    CheckPythonFrames(memory.get(), LoadedSymbols(memory.get()), warnings);
    CheckNativeFrames(memory.get(), /*thread_id=*/0, warnings);
  } else {
    warnings.Remark(kLacksMemory);
  }
  if (warnings.is_empty()) findings.Add(abi::field::kInfo, "Samples: they would lack nothing");
}

}  // namespace

// The process's exit does not stop it, so that a job which hangs in a finalizer still has samples.
constinit const Tracer kSampleTracer = {
    .name = "sampling",
    .source = Source::kSamples,
    .has_own_descriptors = true,
    .wanted = [](const abi::Message& request) { return request.Number(abi::field::kSampleHz) > 0; },
    .options = SampleOptionsOf,
    .configure = ConfigureSampling,
    .prepare = PrepareSampling,
    .start = StartSampling,
    .pause = PauseSampling,
    .flush = [](const Audience& /*stopping*/) { TakeSamplesAtEdge(); },
    .tick = TakeDueSamples,
    .ns_until_tick = NsUntilSamples,
    .stop = StopSampling,
    .inspect = InspectSampling,
    .after_fork = [] { sampling_run = nullptr; }};

}  // namespace planetrace::agent
