#pragma once

#include <map>
#include <vector>

#include "proto/analysis/process_analysis.h"
#include "proto/scan/attribution.h"
#include "proto/scan/code_scan.h"
#include "proto/scan/compilations.h"
#include "proto/scan/device_scan.h"
#include "proto/scan/idle_tally.h"
#include "proto/scan/memory_use.h"
#include "proto/scan/own_cost.h"
#include "proto/scan/profile.h"
#include "proto/scan/training_time.h"
#include "proto/stream/event_stream.h"

namespace planetrace::report {

// No process keeps more steps or collectives than this, even while it is read.
inline constexpr size_t kMaxKeptPerProcess = 200'000;

// Reads one process's events into the shared trees, and keeps what is compared between processes.
//
// Each chunk goes to proto/analysis as it is decoded, which finds the steps and collectives. The
// trees and the training time need the events in the order of their starts, and get them one by
// one.
class ProcessScan {
 public:
  // No list that is kept for the process gets longer than `max_kept`. Of too many steps it keeps
  // the earliest, unless it `keeps_latest`.
  ProcessScan(Profile& profile, ProcessProfile& process, EventDecoder& decoder,
              Attribution& attribution, CodeScan& code, size_t max_kept, bool keeps_latest);

  void Run(const v1::Process& record, EventStream& stream);

 private:
  struct TrackState {
    bool is_known = false;
    analysis::LineRole role = analysis::LineRole::kIgnored;
    LineKind kind = LineKind::kImported;
    Thread* thread = nullptr;  // For a line of a host thread.
    int gpu = 0;               // For a stream. It is an index into ProcessProfile::gpus.
  };

  void ReadEvents(EventStream& stream);
  TrackState Classify(const Track& track, int64_t now_ps);
  Thread& ThreadOf(const Track& track, int64_t now_ps);
  void Follow(Thread& thread, int64_t now_ps);
  void MarkDriver(Thread& thread, int64_t now_ps);
  void AddFrame(Thread& thread, const DecodedEvent& frame, NameId label);
  void AddScope(const TrackState& track, const DecodedEvent& scope);
  void TrackProgress(const TrackState& track, const DecodedEvent& scope, const NameTraits& traits);
  void AddLoaderCall(const Thread& thread, const DecodedEvent& call, const NameTraits& traits);
  void AddLoadingPhase(const Thread& thread, const DecodedEvent& phase);
  void AddPause(const DecodedEvent& pause);
  void AddStep(const TrackState& track, const DecodedEvent& step);
  void AddPhase(const DecodedEvent& event);
  void FinishThreads();
  SelfTimes Largest(const std::vector<int64_t>& ps_by_node) const;
  SelfTimes TimesOfFollowed(CallStack Thread::*stack) const;

  Profile& profile_;
  ProcessProfile& process_;
  EventDecoder& decoder_;
  Attribution& attribution_;
  CodeScan& code_;
  size_t max_kept_;
  bool keeps_latest_;
  TrainingTime training_{process_};
  OwnCostMeter own_cost_;
  CompilationList compilations_{profile_, process_.signs, decoder_.selected(), max_kept_};
  MemoryUse memory_{decoder_.selected()};
  IdleTally idle_{profile_, process_, decoder_.selected(), max_kept_};
  DeviceScan devices_{process_, decoder_, attribution_, training_, idle_, kMaxKeptPerProcess};
  std::vector<TrackState> tracks_;                     // By Track::index.
  std::map<std::pair<int, int64_t>, Thread> threads_;  // By plane and line id.
  std::vector<Thread*> followed_;                      // The threads whose own self times are kept.
  std::map<int, int> gpu_of_plane_;
  std::vector<Collective> phases_;
  bool has_seen_step_ = false;
};

}  // namespace planetrace::report
