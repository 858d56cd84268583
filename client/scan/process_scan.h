#pragma once

#include <array>
#include <map>
#include <vector>

#include "client/scan/attribution.h"
#include "client/scan/profile.h"
#include "client/scan/sighting.h"
#include "client/scan/step_scan.h"
#include "client/scan/training_time.h"

namespace planetrace::report {

// Reads one process's events into the shared trees, and keeps what is compared between processes.
class ProcessScan {
 public:
  // No list that is kept for the process gets longer than `max_kept`.
  ProcessScan(Profile& profile, ProcessProfile& process, SightingReader& reader,
              Attribution& attribution, size_t max_kept);

  void Run(EventStream& stream);

  bool hit_limit() const { return hit_limit_ || steps_.hit_limit(); }

 private:
  enum class Role : uint8_t {
    kUnseen,
    kIgnored,
    kOverhead,  // A profiler's own work, which is not the job's time.
    kFrames,
    kScopes,
    kImportedHost,
    kSteps,
    kRanges,
    kCollectives,
    kDevice,
  };
  struct Lane {
    Role role = Role::kUnseen;
    Thread* thread = nullptr;
    int gpu = 0;
  };
  // Where a collective was seen. A process can show one in several places.
  enum Source : uint8_t { kOnDevice, kInPlugin, kInBackend, kByName, kPhase, kSourceCount };

  Lane Classify(const Track& track, int64_t now_ps);
  Thread& ThreadOf(const Track& track, int64_t now_ps);
  void Follow(Thread& thread, int64_t now_ps);
  void MarkDriver(Thread& thread, int64_t now_ps);
  void AddFrame(Thread& thread, const Sighting& frame, NameId label);
  void AddScope(const Lane& lane, const Sighting& scope);
  void NoteLandmark(Thread& thread, const Sighting& scope, const NameTraits& traits);
  void NoteLoaderCall(const Thread& thread, const Sighting& call, const NameTraits& traits);
  void AddDeviceEvent(const Lane& lane, const Sighting& event);
  void CountLaunch(const Sighting& kernel, const Attribution::Origin* launch);
  void AddStep(Thread& thread, const Sighting& step);
  void AddCollective(Source source, const Sighting& event, int gpu = -1);
  NameId NameOfCollective(const Sighting& event, bool is_kernel);
  bool NeverEnded(const Sighting& event);
  Interval SelectedPartOf(const Sighting& event) const;
  void FinishThreads();
  void FinishCollectives();
  SelfTimes Largest(const std::vector<int64_t>& ps_by_node) const;
  SelfTimes TimesOfFollowed(CallStack Thread::*stack) const;

  Profile& profile_;
  ProcessProfile& process_;
  SightingReader& reader_;
  Attribution& attribution_;
  size_t max_kept_;
  TrainingTime training_{process_};
  StepScan steps_{profile_, process_, reader_, training_, max_kept_};
  std::vector<Lane> lanes_;  // By track.
  std::map<std::pair<int, int64_t>, Thread> threads_;
  std::vector<Thread*> followed_;
  std::map<int, int> gpu_of_plane_;
  std::array<std::vector<Collective>, kSourceCount> collectives_;
  std::vector<int64_t> kernel_ps_;  // By node.
  uint64_t last_correlation_ = 0;   // Of a kernel.
  bool has_seen_step_ = false;
  bool hit_limit_ = false;
};

}  // namespace planetrace::report
