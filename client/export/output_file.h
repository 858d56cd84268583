#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/export/block_writer.h"
#include "proto/base/file.h"

namespace planetrace {

// The files of one result. None gets its name before all are whole, and until then a failure or a
// signal leaves the disk as it was. A file that is replaced hands on who may read it.
class OutputSet {
 public:
  // For folders of the result that are made before its files.
  PendingFiles& pending() { return pending_; }
  absl::Status Publish();

 private:
  friend class OutputFile;
  absl::StatusOr<File> CreateDraft(const std::filesystem::path& path);

  PendingFiles pending_;
  std::vector<std::pair<std::filesystem::path, std::filesystem::path>> renames_;
  std::filesystem::path last_replaced_;  // A further part of a private result is private too.
};

// A result file. It appears under its name only once it is whole. "-" is standard output, and a
// name that ends in ".gz" compresses.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::filesystem::path& path,
                                                            bool always_gzip = false);
  // One of several. It appears when `set` is published.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::filesystem::path& path,
                                                            OutputSet& set);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  // A failure is kept for Commit.
  void Write(absl::string_view data) { writer_->Write(data); }
  // For writing in place: see BlockWriter.
  char* Reserve(size_t size) { return writer_->Reserve(size); }
  void Advance(char* end) { writer_->Advance(end); }
  absl::Status Commit();

  const absl::Status& status() const { return writer_->status(); }
  uint64_t bytes_written() const { return writer_->size(); }  // Before compression.

 private:
  OutputFile() = default;
  absl::Status Open(const std::filesystem::path& name, bool always_gzip, OutputSet& set);

  OutputSet own_set_;  // Stays empty if the file belongs to another.
  std::optional<BlockWriter> writer_;
};

// "-", or another name for it, such as /dev/stdout.
bool IsStandardOutput(const std::filesystem::path& path);

// Where work files for an output go: beside it, since that disk must have the room anyway.
std::filesystem::path ScratchFolderFor(const std::filesystem::path& output);

}  // namespace planetrace
