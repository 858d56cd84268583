#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "proto/base/file.h"
#include "proto/stream/progress.h"

struct gzFile_s;

namespace planetrace {

inline constexpr absl::string_view kByteOrderMark = "\uFEFF";

// Another tool's profile: a file or a pipe, plain or gzipped. Its content, not its name, says what
// it is.
class InputFile {
 public:
  enum class Kind { kXSpace, kJson, kFlightDump, kSqlite, kSpeedscope, kFoldedStacks };

  // Refuses an empty or foreign file, and says what it seems to be.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  // Returns 0 at the end, and from where a gzip file is cut short or damaged.
  absl::StatusOr<size_t> Read(char* data, size_t size);
  // Instead of Read. Unpacks into `scratch_folder` if it must.
  absl::StatusOr<File> ForRandomAccess(const std::filesystem::path& scratch_folder);
  // Whether other readers can open its path: it is neither gzipped nor a pipe.
  bool IsPlainFile() const;
  // Instead of Read.
  absl::Status UnpackInto(File& copy, uint64_t max_bytes);

  // Why the reading ended early, if it did.
  const absl::Status& damage() const { return damage_; }
  Kind kind() const { return kind_; }
  const std::filesystem::path& path() const { return path_; }

 private:
  InputFile() = default;

  std::filesystem::path path_;
  std::shared_ptr<gzFile_s> file_;
  std::string head_;  // Read to learn the kind, and not yet handed out.
  absl::Status damage_;
  std::unique_ptr<Progress> progress_;
  Kind kind_ = Kind::kXSpace;
};

// Whether a file that is not named like a profile starts like a flight recorder's dump. Other
// pickles do not.
bool HoldsFlightDump(const std::filesystem::path& path);
bool HoldsPySpyStacks(const std::filesystem::path& path);

// Whether it is named like Nsight Systems' own format, which only nsys reads.
bool IsNamedLikeNsightReport(const std::filesystem::path& path);
std::string NsightExportCommand(const std::filesystem::path& report);

// "`path` is not a profile that planetrace reads: it seems to be `what`".
absl::Status ForeignFileError(const std::filesystem::path& path, absl::string_view what);

// "node" for "logs/node.xplane.pb.gz".
std::string ProfileStem(const std::filesystem::path& path);

}  // namespace planetrace
