#include "client/session/opened_inputs.h"

#include <set>

#include "absl/synchronization/mutex.h"

namespace planetrace {
namespace {

ABSL_CONST_INIT absl::Mutex opened_inputs_mutex(absl::kConstInit);
std::set<std::filesystem::path> opened_inputs ABSL_GUARDED_BY(opened_inputs_mutex);

}  // namespace

void RememberOpenedInput(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::path real = std::filesystem::canonical(path, error);
  const absl::MutexLock lock(&opened_inputs_mutex);
  if (!error) opened_inputs.insert(std::move(real));
}

bool WasOpenedAsInput(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(path, error);
  const absl::MutexLock lock(&opened_inputs_mutex);
  return !error && opened_inputs.contains(real);
}

}  // namespace planetrace
