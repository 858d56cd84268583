// Findings are the conclusions that a report draws from a profile, each with its evidence.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/diagnose/causes.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

// What kind of thing is at the root of a finding.
enum class RootCause {
  kUnknown,
  kCode,
  kLoader,
  kGc,
  kGil,
  kCpuContention,
  kIo,
  kCompile,
  kMemory,
  kGpu,
  kNetwork
};

// As JSON has it: "cpu_contention".
const char* NameOf(RootCause cause);

// An arrow in the picture of who waits for whom. Both ends are indexes into Profile::processes.
struct Wait {
  std::vector<int> waiting;
  std::vector<int> awaited;
  std::string where;  // "all_reduce 31 of group 0".
  double ns = 0;      // For how long each of them waits.
};

struct Finding {
  std::string kind;
  std::string summary;
  std::vector<std::string> evidence;
  std::string job;  // Empty if it is about no one job.
  // Of a finding about one process, or else of the worst of those at fault.
  std::string process;
  std::string host;
  int rank = kNoRank;
  int pid = 0;
  std::vector<Cause> causes;
  std::vector<int> ranks;  // Those at fault, in order, and never a victim.
  RootCause cause = RootCause::kUnknown;
  std::optional<double> speedup;  // The step time now, over the step time with this mended.
  std::string advice;             // What to try, in a sentence.
  std::optional<int> stage;       // Of a pipeline, counted from 0.
  // The share of the job's time that it costs. Findings other than deaths and hangs are ordered by
  // it.
  double cost = 0;

  // What the page draws. The first two are indexes into Profile::processes.
  std::vector<int> culprits;  // Those whose code explains it, the worst first.
  std::vector<int> peers;     // Those that they were compared with.
  Interval when;              // The incident. It has no length if the fault is there all the time.
  std::vector<Wait> waits;
};

// One that puts the fault on these processes, of which the first is the worst.
Finding FindingAbout(const Profile& profile, const std::vector<int>& processes, const char* kind);

// How a summary names those at fault: "Rank 3 on node-1", or "Ranks 8-15 of job 2 on node-2".
std::string SubjectOf(const Profile& profile, const std::vector<int>& processes);

// "rank 3", "ranks 0-2, 5", or the label of a process that has no rank. A long list is shortened.
std::string NamesOf(const Profile& profile, const std::vector<int>& processes);

}  // namespace planetrace::report
