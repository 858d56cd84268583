// Writes the stacks that another sampler took as the samples of a session, a host for each process.
//
// Such files say how long each stack was seen, but not when, nor what its thread was doing. So a
// thread's stacks are laid end to end from the time 0, and all count as running.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "client/import/imported_host.h"
#include "proto/xplane/stack_table_builder.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {

inline constexpr char kSampledJobName[] = "py-spy";
// py-spy's default, for a file that has only counts.
inline constexpr int64_t kAssumedSampleNs = 10'000'000;
inline constexpr char kAssumedRateNote[] =
    "its file has counts and no rate, so times assume py-spy's 100 samples a second; shares hold "
    "at any rate";
// Frames beyond the outermost so many are left out.
inline constexpr size_t kMaxSampledDepth = 4096;

// Whatever is not known is 0 or empty.
struct SampledThread {
  int32_t pid = 0;
  std::string command;
  int64_t tid = 0;
  std::string name;
};

// These two read the frames that py-spy puts before a stack: `process 41:"python train.py"` and
// `thread (42): MainThread`. They return false for any other text.
bool ReadProcessFrame(absl::string_view text, SampledThread& thread);
bool ReadThreadFrame(absl::string_view text, SampledThread& thread);

// The file tells a native frame from a Python one.
StackFrame SampledFrame(absl::string_view function, absl::string_view file, int64_t line);

class SampleImport {
 public:
  explicit SampleImport(std::filesystem::path path) : path_(std::move(path)) {}

  // `frames` has the outermost first.
  absl::Status Add(const SampledThread& thread, std::span<const StackFrame> frames, uint64_t count,
                   double duration_ns);
  void Note(const std::string& note) { notes_.push_back(note); }
  // Makes every process partial.
  void Lose(const std::string& reason) { losses_.push_back(reason); }

  bool empty() const { return processes_.empty(); }
  absl::StatusOr<std::vector<ImportedHost>> Finish() &&;

 private:
  struct Process {
    ImportedHost host;
    ChunkBuilder rows{kHostPlane};
    StackTableBuilder stacks;
    absl::flat_hash_map<int64_t, int64_t> ends_ns;  // By thread.
  };

  absl::StatusOr<Process*> ProcessOf(const SampledThread& thread);
  absl::Status Flush();

  std::filesystem::path path_;
  std::map<int32_t, Process> processes_;
  size_t threads_ = 0;
  size_t waiting_bytes_ = 0;
  std::vector<std::string> notes_;
  std::vector<std::string> losses_;
};

}  // namespace planetrace
