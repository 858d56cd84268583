#pragma once

#include "proto/scan/attribution.h"
#include "proto/scan/code_scan.h"
#include "proto/stream/host_streams.h"

namespace planetrace::report {

// Workers and launchers make no steps, and there are many of them.
inline bool MayStep(const v1::Process& process) {
  return process.role() != kWorkerRole && process.role() != kLauncherRole;
}

// How many steps, and how many collectives, each of that many processes may keep one by one.
size_t MaxKeptOfEach(size_t processes);

// Reads processes into a profile, one after another. All that compares them comes later.
class Scanner {
 public:
  struct Options {
    Interval selected;          // On the profile's timeline.
    bool idle_threads = false;  // Whether the code view counts the threads that only idle.
    size_t max_kept = 0;        // Steps, and collectives, of each process.
    size_t max_rows = 0;        // Half as many as the timelines of its threads may have.
    bool decodes_ahead = true;  // On a second thread.
    bool keeps_latest = false;  // Of too many steps. Otherwise it is the earliest.
  };

  Scanner(HostStreams& streams, const Options& options, Profile& profile);

  // `host` is an index into the streams. Of `process`, who it is must be set already, and its
  // `history_until_ps`.
  void ScanProcess(int host, const v1::Process& record, ProcessProfile& process);
  // Call it after ScanProcess, unless the next process has the same rank.
  void EndRank(int rank) { code_.EndRank(rank); }
  // Goes on as if it had read `processes` itself. `later` has read them into a profile of its own,
  // and is of no more use. Both must have ended their last rank.
  void Merge(Scanner& later, std::span<ProcessProfile> processes);
  // Call it after the last process.
  void Finish() { code_.Finish(); }

  // Reads what belongs to no process. It tallies the host's faults as those of `profile_host`, and
  // returns the memory of its cards.
  std::vector<MemorySeries> ScanHost(int host, int profile_host);

 private:
  HostStreams& streams_;
  const Options options_;
  Profile& profile_;
  EventDecoder decoder_{profile_.names, options_.selected};
  Attribution attribution_{profile_, decoder_};
  CodeScan code_{profile_, options_.selected, options_.idle_threads, options_.max_rows};
};

}  // namespace planetrace::report
