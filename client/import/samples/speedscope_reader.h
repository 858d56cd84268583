// Reads the sampled profiles of a speedscope file. Its frames may come after the samples that use
// them, as py-spy's do, so all of it is held in memory, with each distinct stack once.
#pragma once

#include <string>
#include <vector>

#include "client/import/input_file.h"

namespace planetrace {

struct SpeedscopeFile {
  struct Frame {
    std::string name;
    std::string file;
    int64_t line = 0;
  };
  // Stack N is nodes[N - 1], and stack 0 has no frames.
  struct Node {
    uint32_t caller = 0;
    uint32_t frame = 0;  // It may be out of range.
  };
  // So many samples in a row have that weight.
  struct Weights {
    double each = 0;
    uint64_t count = 0;
  };
  struct Profile {
    std::string type;
    std::string name;
    std::string unit;
    std::vector<uint32_t> stacks;  // One for each sample.
    std::vector<Weights> weights;
  };

  std::vector<Frame> frames;
  std::vector<Node> nodes;
  std::vector<Profile> profiles;
};

absl::StatusOr<SpeedscopeFile> ReadSpeedscope(InputFile& input);

}  // namespace planetrace
