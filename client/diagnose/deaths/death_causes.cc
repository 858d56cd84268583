#include "client/diagnose/deaths/death_causes.h"

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/diagnose/hangs/hang_causes.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

struct DeathCause {
  RootCause cause;
  std::string advice;
};

// An error of a GPU or a link on its host, shortly before it ended.
const FaultTally::Kind* HardwareFaultBefore(const Profile& profile, const ProcessProfile& process) {
  for (const auto& [kind, sum] : profile.faults.sums()) {
    if (kind.host != process.host || !sum.concerns_job ||
        hang::CauseOfFault(kind) == RootCause::kUnknown) {
      continue;
    }
    for (const Ending::Fault& fault : process.ending->faults_before) {
      if (absl::StartsWith(fault.text, kind.name)) return &kind;
    }
  }
  return nullptr;
}

// An exception's type and message are all that frameworks give.
DeathCause CauseOfException(const std::string& exception) {
  static const LazyRE2 kDeviceMemory = {
      "(CUDA|HIP|XPU)( error:)? out of memory|OutOfMemoryError|RESOURCE_EXHAUSTED|_ALLOC_FAILED"};
  static const LazyRE2 kHostMemory = {"^\\S*MemoryError|(?i:can(no|')t allocate memory)"};
  static const LazyRE2 kWorker = {"DataLoader (worker|timed out)"};
  static const LazyRE2 kKernelsAssertion = {"device-side assert|CUDA_ERROR_ASSERT|cudaErrorAssert"};
  static const LazyRE2 kDevice = {
      "(CUDA|HIP|cuDNN|ECC) error|AcceleratorError|CU(BLAS|DNN)_STATUS_|CUDA_ERROR_"};
  static const LazyRE2 kConnection = {"^\\S*(Connection\\w*Error|gaierror)"};
  if (RE2::PartialMatch(exception, *kDeviceMemory)) {
    return {RootCause::kMemory,
            "Lower the batch size or checkpoint activations, and look for tensors that are kept "
            "from step to step."};
  }
  if (RE2::PartialMatch(exception, *kHostMemory)) {
    return {RootCause::kMemory, "Give the job more host memory, or hold less data in it at once."};
  }
  if (RE2::PartialMatch(exception, *kWorker)) {
    return {RootCause::kLoader,
            "Run the dataset with num_workers=0 to see the worker's failure in the rank itself."};
  }
  // CUDA reports it like a fault of the GPU, but the kernel has only refused its input.
  if (RE2::PartialMatch(exception, *kKernelsAssertion)) {
    return {RootCause::kCode,
            "Read the kernel's assertion in the job's log: most often an index or a label is out "
            "of range. With CUDA_LAUNCH_BLOCKING=1 the traceback has the line that launched it."};
  }
  if (RE2::PartialMatch(exception, *kDevice)) {
    return {RootCause::kGpu,
            "Run again with CUDA_LAUNCH_BLOCKING=1 to find the kernel, and test the GPU if it "
            "fails only there."};
  }
  if (RE2::PartialMatch(exception, *kConnection)) {
    return {RootCause::kNetwork, "Check the server that it was talking to, and retry that call."};
  }
  return {RootCause::kCode, "Mend the error at the last line of its traceback."};
}

DeathCause CauseOfStatus(const ProcessProfile& process) {
  const v1::Exit& exit = process.ending->record.exit();
  if (exit.out_of_memory()) {
    return {
        RootCause::kMemory,
        "Raise the job's memory limit, or use fewer loader workers and hold less data in them."};
  }
  if (process.role == kWorkerRole) {
    return {RootCause::kLoader,
            "Check the room in /dev/shm and the worker's memory, or run with num_workers=0 to see "
            "how it fails."};
  }
  if (exit.has_code()) return {RootCause::kCode, "Read the end of its log for why it exited."};
  for (const int crash : {SIGSEGV, SIGABRT, SIGFPE, SIGILL}) {
    if (exit.signal() != crash) continue;
    return {RootCause::kCode,
            "Read the end of its log, and run it with PYTHONFAULTHANDLER=1 or a core dump to see "
            "where it crashes."};
  }
  return {RootCause::kUnknown,
          "Find who ended it in the logs of the scheduler and the kernel: a time limit, an "
          "eviction or a lack of memory."};
}

DeathCause CauseOfLostPeer(const Profile& profile, const ProcessProfile& process) {
  const Job& job = profile.jobs[process.job];
  if (!job.is_whole) {
    return {RootCause::kUnknown,
            "Look at the ranks that this report lacks: one may have gone first."};
  }
  // NCCL's watchdog ends a process with no exception.
  static const LazyRE2 kTimeout = {"(?i)^$|timed? ?out"};
  if (RE2::PartialMatch(process.ending->record.exit().exception(), *kTimeout)) {
    return {RootCause::kUnknown,
            "Run planetrace why before the timeout, or with a history, to see who did not come."};
  }
  return {RootCause::kNetwork, "Check the network between the job's hosts."};
}

}  // namespace

void ExplainDeath(const Profile& profile, const ProcessProfile& process, bool lost_peer,
                  Finding& finding) {
  const std::string& exception = process.ending->record.exit().exception();
  DeathCause found = lost_peer           ? CauseOfLostPeer(profile, process)
                     : exception.empty() ? CauseOfStatus(process)
                                         : CauseOfException(exception);
  // A fault of the machine explains a crash or a lost peer, but no ValueError.
  const bool may_be_hardware = exception.empty() ? found.cause != RootCause::kMemory
                                                 : lost_peer || found.cause == RootCause::kGpu;
  const FaultTally::Kind* fault = HardwareFaultBefore(profile, process);
  if (fault != nullptr && may_be_hardware) {
    found = {hang::CauseOfFault(*fault), hang::AdviceOnFault(profile, *fault)};
  }
  finding.cause = found.cause;
  finding.advice = std::move(found.advice);
}

}  // namespace planetrace::report
