// Files that must not outlive the work that they are for, even if a signal ends the program.
//
//   PendingFiles pending;
//   RETURN_IF_ERROR(pending.CreateFolders(folder));
//   ASSIGN_OR_RETURN(File file, pending.CreateFile(folder / "result"));
//   ...               // An early return, or Ctrl-C, removes the file and the new folders.
//   pending.Keep();
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace planetrace {

class File;

class PendingFiles {
 public:
  PendingFiles();
  PendingFiles(PendingFiles&& other) noexcept = default;
  PendingFiles& operator=(PendingFiles&& other) noexcept {
    entries_.swap(other.entries_);
    return *this;
  }
  ~PendingFiles();

  // `create` makes a file or folder and returns its path. It will be removed with all it holds.
  absl::StatusOr<std::filesystem::path> Add(
      absl::FunctionRef<absl::StatusOr<std::filesystem::path>()> create);
  // Opens a new file for writing. ALREADY_EXISTS if the name is taken.
  absl::StatusOr<File> CreateFile(const std::filesystem::path& path, int mode = 0666);
  // Makes those that are missing. They will be removed only if they are empty by then.
  absl::Status CreateFolders(const std::filesystem::path& path);

  // Lets all that was added so far stay, if `finish` succeeds. A signal's cleanup waits until both
  // are done.
  absl::Status KeepAfter(absl::FunctionRef<absl::Status()> finish);
  void Keep();

  struct Entry {
    std::filesystem::path path;
    bool only_if_empty = false;
  };

 private:
  std::unique_ptr<std::vector<Entry>> entries_;  // On the heap, where a signal's cleanup finds it.
};

// From now on, a signal that would end the program first removes all pending files, and then ends
// it. Signals that are ignored or have a handler are left alone, and so is the signal mask, so a
// program that this one starts gets the same as this one got.
void RemovePendingFilesOnSignals();

// Never returns once such a signal has come. Work fails when its files vanish under it, and that
// must neither be reported nor decide the exit code.
void YieldToFatalSignal();

}  // namespace planetrace
