#include "proto/base/pending_files.h"

#include <fcntl.h>

#include <atomic>
#include <csignal>
#include <set>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "proto/base/child_process.h"
#include "proto/base/file.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

using PendingList = std::vector<PendingFiles::Entry>;

constexpr int kFatalSignals[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGPIPE, SIGALRM,
                                 SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};

// A signal handler cannot safely remove folders, so it only wakes a thread, the cleaner, that does.
std::atomic<pid_t> cleaning_pid = 0;  // 0 until RemovePendingFilesOnSignals.
std::atomic<int> cleaner_pipe = -1;   // Its writing end, once the thread runs.
std::atomic<int> fatal_signal = 0;

struct PendingRegistry {
  // It also guards the lists' entries. The cleaner takes it and never gives it back.
  absl::Mutex mutex;
  std::set<const PendingList*> lists ABSL_GUARDED_BY(mutex);
  // How many calls of KeepAfter are under way. The cleaner waits for them.
  int finishing ABSL_GUARDED_BY(mutex) = 0;
};

// Never destroyed, since the cleaner may run while the program exits.
PendingRegistry& ThePendingRegistry() {
  static auto* const registry = new PendingRegistry;
  return *registry;
}

void RemoveEntries(const PendingList& entries) {
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (entry->only_if_empty) {
      rmdir(entry->path.c_str());
      continue;
    }
    // Other threads may still be adding files to a folder, or removing them.
    constexpr int kAttempts = 100;
    std::error_code error;
    for (int attempt = 0; attempt == 0 || (error && attempt < kAttempts); ++attempt) {
      std::filesystem::remove_all(entry->path, error);
    }
  }
}

void DieOf(int number) {
  signal(number, SIG_DFL);
  kill(getpid(), number);
  // The kernel does not end pid 1 of a container that way.
  if (getpid() == 1) _exit(128 + number);
}

void OnFatalSignal(int number) {
  // A forked child has no cleaner, and the files are not its own.
  if (cleaner_pipe < 0 || getpid() != cleaning_pid) return DieOf(number);
  const int saved_errno = errno;
  int none = 0;
  if (fatal_signal.compare_exchange_strong(none, number) && write(cleaner_pipe, "", 1) != 1) {
    DieOf(number);
  }
  errno = saved_errno;
}

void AwaitSignalAndClean(int wake_up) {
  for (char byte = 0; read(wake_up, &byte, 1) != 1;) {
    if (errno != EINTR) return;
  }
  PendingRegistry& registry = ThePendingRegistry();
  const auto is_zero = +[](int* count) { return *count == 0; };
  const absl::MutexLock lock(&registry.mutex, absl::Condition(is_zero, &registry.finishing));
  // Twice, since one list's folder may be empty only when another list's files are gone.
  for (int pass = 0; pass < 2; ++pass) {
    for (const PendingList* entries : registry.lists) RemoveEntries(*entries);
  }
  DieOf(fatal_signal);
  while (true) pause();  // No thread may make another file before the signal takes effect.
}

void CatchFatalSignals() {
  for (const int number : kFatalSignals) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = OnFatalSignal;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

// Called under the registry's lock. A command that never has files, such as `run`, gets no thread.
void PrepareCleaner() {
  if (cleaning_pid == 0) return;
  CatchFatalSignals();  // A command may have put back the default after a handler of its own.
  if (cleaner_pipe >= 0) return;
  absl::StatusOr<Pipe> wake_up = Pipe::Open();
  if (!wake_up.ok()) return;
  // The thread blocks all signals, so that it takes none that another thread waits for.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(AwaitSignalAndClean, wake_up->reader.Release()).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  cleaner_pipe = wake_up->writer.Release();
}

}  // namespace

PendingFiles::PendingFiles() : entries_(std::make_unique<PendingList>()) {
  const absl::MutexLock lock(&ThePendingRegistry().mutex);
  ThePendingRegistry().lists.insert(entries_.get());
}

PendingFiles::~PendingFiles() {
  if (entries_ == nullptr) return;
  const absl::MutexLock lock(&ThePendingRegistry().mutex);
  RemoveEntries(*entries_);
  ThePendingRegistry().lists.erase(entries_.get());
}

absl::StatusOr<std::filesystem::path> PendingFiles::Add(
    absl::FunctionRef<absl::StatusOr<std::filesystem::path>()> create) {
  const absl::MutexLock lock(&ThePendingRegistry().mutex);
  PrepareCleaner();
  ASSIGN_OR_RETURN(std::filesystem::path path, create());
  entries_->push_back({path});
  return path;
}

absl::StatusOr<File> PendingFiles::CreateFile(const std::filesystem::path& path, int mode) {
  const absl::MutexLock lock(&ThePendingRegistry().mutex);
  PrepareCleaner();
  ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY | O_CREAT | O_EXCL, mode));
  entries_->push_back({path});
  return file;
}

absl::Status PendingFiles::CreateFolders(const std::filesystem::path& path) {
  const absl::MutexLock lock(&ThePendingRegistry().mutex);
  PrepareCleaner();
  for (std::filesystem::path& folder : MissingFolders(path)) {
    entries_->push_back({std::move(folder), /*only_if_empty=*/true});
  }
  return planetrace::CreateFolders(path);
}

absl::Status PendingFiles::KeepAfter(absl::FunctionRef<absl::Status()> finish) {
  PendingRegistry& registry = ThePendingRegistry();
  {
    const absl::MutexLock lock(&registry.mutex);
    ++registry.finishing;
  }
  absl::Status status = finish();  // The lock is not held, since it may have pending files too.
  const absl::MutexLock lock(&registry.mutex);
  --registry.finishing;
  if (status.ok()) entries_->clear();
  return status;
}

void PendingFiles::Keep() {
  const absl::MutexLock lock(&ThePendingRegistry().mutex);
  entries_->clear();
}

void RemovePendingFilesOnSignals() {
  cleaning_pid = getpid();
  CatchFatalSignals();
}

void YieldToFatalSignal() {
  while (fatal_signal != 0) pause();
}

}  // namespace planetrace
