// Lets long work say how far it is, without knowing whether anyone is watching.
//
//   Progress progress("Reading " + path, file_size);
//   while (ReadBlock(block)) progress.Advance(block.size());
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace planetrace {

struct ProgressState {
  std::string activity;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;  // 0 if it is not known, as for a pipe.
  std::string unit;          // Set if those two count something else, such as "host".
};

// One piece of work, which is under way as long as this object lives. Several may be under way at
// once, on any threads. Each call takes a lock, so make one for a block and not for an event.
class Progress {
 public:
  explicit Progress(std::string activity, uint64_t total_bytes = 0, std::string unit = "");
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void Advance(uint64_t bytes);
  void AdvanceTo(uint64_t done_bytes);

 private:
  ProgressState state_;
};

// Is told, one call at a time, of all work under way, the oldest first, whenever that changes.
// It must not use Progress itself.
using ProgressListener = std::function<void(const std::vector<const ProgressState*>&)>;
void SetProgressListener(ProgressListener listener);

}  // namespace planetrace
