#include "proto/stream/progress.h"

#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace planetrace {
namespace {

struct ProgressBoard {
  std::vector<const ProgressState*> under_way;
  ProgressListener listener;
};

void UpdateProgress(absl::FunctionRef<void(ProgressBoard&)> change) {
  static absl::Mutex mutex(absl::kConstInit);
  static ProgressBoard board;  // Guarded by `mutex`.
  const absl::MutexLock lock(&mutex);
  change(board);
  if (board.listener) board.listener(board.under_way);
}

}  // namespace

Progress::Progress(std::string activity, uint64_t total_bytes, std::string unit)
    : state_{.activity = std::move(activity), .total_bytes = total_bytes, .unit = std::move(unit)} {
  UpdateProgress([this](ProgressBoard& board) { board.under_way.push_back(&state_); });
}

Progress::~Progress() {
  UpdateProgress([this](ProgressBoard& board) { std::erase(board.under_way, &state_); });
}

void Progress::Advance(uint64_t bytes) {
  UpdateProgress([&](ProgressBoard&) { state_.done_bytes += bytes; });
}

void Progress::AdvanceTo(uint64_t done_bytes) {
  UpdateProgress([&](ProgressBoard&) { state_.done_bytes = done_bytes; });
}

void SetProgressListener(ProgressListener listener) {
  UpdateProgress([&](ProgressBoard& board) { board.listener = std::move(listener); });
}

}  // namespace planetrace
