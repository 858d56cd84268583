#include "client/import/input_file.h"

#include <fcntl.h>
#include <zlib.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/import/flight/pickle_reader.h"
#include "client/import/samples/folded_import.h"
#include "client/session/opened_inputs.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

// Twice what protobuf can write.
constexpr uint64_t kMaxUnpackedBytes = uint64_t{4} << 30;

constexpr size_t kHeadBytes = 4096;

constexpr std::pair<absl::string_view, absl::string_view> kForeignMagics[] = {
    {"PTFR", "one host's stream of a session: name the folder that holds it"},
    {"PAR1", "a Parquet file"},
    {"\x89HDF", "an HDF5 file"},
    {"PERFILE2", "a Linux perf recording"},
    {"\x83\xaf\x70\xd1", "a Riegeli file"},
    {"version https://git-lfs", "a Git LFS pointer: run git lfs pull"},
    {"PK\x03\x04", "a zip archive: unpack it first"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it first"},
    {"\3757zXZ", "compressed with xz: unpack it first"},
    {"BZh", "compressed with bzip2: unpack it first"},
    {"\x1f\x8b", "gzipped twice: unpack it first"},
    {"\xff\xfe", "UTF-16 text: save it as UTF-8"},
    {"\xfe\xff", "UTF-16 text: save it as UTF-8"},
    {"\177ELF", "a program or library"},
    {"\x89PNG", "a PNG image"},
    {"%PDF", "a PDF document"},
};

// An XSpace starts with a line feed too, but its tags are control characters.
bool StartsAsText(absl::string_view head) {
  if (absl::StartsWith(head, "{") || absl::StartsWith(head, "[") || absl::StartsWith(head, "\r"))
    return true;
  head = head.substr(0, 32);
  return std::none_of(head.begin(), head.end(),
                      [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); });
}

const LazyRE2 kOfTrace = {R"re("(traceEvents|distributedInfo|ph)"\s*:)re", RE2::Latin1};

// A trace has a "pg_config" too, but as a list.
bool StartsAsFlightDump(absl::string_view head) {
  static const LazyRE2 kPickled = {
      "pg_config|profiling_name|time_created_|collective_seq_id|"
      "(?s)entries.{1,20}frames",
      RE2::Latin1};
  static const LazyRE2 kOfDump = {
      R"re("(pg_config|pg_status|nccl_comm_state)"\s*:\s*\{|"(profiling_name|collective_seq_id)"\s*:)re",
      RE2::Latin1};
  const re2::StringPiece text(head.data(), head.size());
  if (StartsAsPickle(head)) return RE2::PartialMatch(text, *kPickled);
  return absl::StartsWith(absl::StripLeadingAsciiWhitespace(head), "{") &&
         RE2::PartialMatch(text, *kOfDump) && !RE2::PartialMatch(text, *kOfTrace);
}

// py-spy writes the schema first, but a tool that rewrites the file may put any key there.
bool StartsAsSpeedscope(absl::string_view head) {
  static const LazyRE2 kOfSpeedscope = {
      R"re((?s)"\$schema"\s*:\s*"[^"]*speedscope|"activeProfileIndex"\s*:|"shared"\s*:\s*\{\s*"frames"|)re"
      R"re("profiles"\s*:\s*\[\s*\{.*("sampled"|"(startValue|endValue)"\s*:|"samples"\s*:\s*\[\s*\[))re",
      RE2::Latin1};
  const re2::StringPiece text(head.data(), head.size());
  return absl::StartsWith(head, "{") && RE2::PartialMatch(text, *kOfSpeedscope) &&
         !RE2::PartialMatch(text, *kOfTrace);
}

// Empty if it cannot be read.
std::string HeadOf(const fs::path& path) {
  gzFile file = gzopen(path.c_str(), "rbe");
  if (file == nullptr) return "";
  std::string head(kHeadBytes, '\0');
  head.resize(gzfread(head.data(), 1, head.size(), file));
  gzclose(file);
  return std::string(absl::StripPrefix(head, kByteOrderMark));
}

absl::StatusOr<InputFile::Kind> KindOfHead(const fs::path& path, absl::string_view head) {
  if (absl::StartsWith(head, "SQLite format 3")) return InputFile::Kind::kSqlite;
  if (absl::StartsWith(head, "NVIDIA Tegra Profiler Report") ||
      (IsNamedLikeNsightReport(path) && !StartsAsText(head))) {
    return ForeignFileError(
        path, "an Nsight Systems report. Convert it with: " + NsightExportCommand(path));
  }
  for (const auto& [magic, what] : kForeignMagics) {
    if (absl::StartsWith(head, magic)) return ForeignFileError(path, what);
  }
  constexpr size_t kTarMagicAt = 257;
  if (head.size() > kTarMagicAt && absl::StartsWith(head.substr(kTarMagicAt), "ustar")) {
    return ForeignFileError(path, "a tar archive: unpack it first");
  }
  if (StartsAsPickle(head) || StartsAsFlightDump(head)) return InputFile::Kind::kFlightDump;
  if (!StartsAsText(head)) return InputFile::Kind::kXSpace;
  if (StartsAsFoldedStacks(head)) return InputFile::Kind::kFoldedStacks;
  head = absl::StripLeadingAsciiWhitespace(head);
  if (head.empty()) return absl::DataLossError(path.string() + " is empty");
  if (StartsAsSpeedscope(head)) return InputFile::Kind::kSpeedscope;
  if (head[0] == '{' || head[0] == '[') return InputFile::Kind::kJson;
  if (head[0] == '<' && absl::StrContains(head, "<svg")) {
    return ForeignFileError(
        path, "an SVG image. For a flame graph's stacks, give py-spy --format speedscope");
  }
  return ForeignFileError(path, head[0] == '<' ? "an HTML or XML page" : "plain text");
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const fs::path& path) {
  InputFile input;
  input.path_ = path;
  gzFile file = gzopen(path.c_str(), "rbe");
  if (file == nullptr) return ErrnoError("cannot open " + path.string());
  input.file_.reset(file, &gzclose);
  if (std::error_code ignored; fs::is_regular_file(path, ignored)) RememberOpenedInput(path);
  // Where it finds damage, zlib discards a buffer of what it has unpacked, so that stays small.
  gzbuffer(file, 1 << 14);
  std::string head(kHeadBytes, '\0');
  ASSIGN_OR_RETURN(const size_t size, input.Read(head.data(), head.size()));
  if (size == 0) RETURN_IF_ERROR(input.damage_);
  input.head_ = std::string(absl::StripPrefix({head.data(), size}, kByteOrderMark));
  ASSIGN_OR_RETURN(input.kind_, KindOfHead(path, input.head_));
  std::error_code is_pipe;
  const uintmax_t file_bytes = fs::file_size(path, is_pipe);
  input.progress_ =
      std::make_unique<Progress>("Reading " + path.string(), is_pipe ? 0 : file_bytes);
  return input;
}

absl::StatusOr<size_t> InputFile::Read(char* data, size_t size) {
  if (!head_.empty()) {
    const size_t count = head_.copy(data, size);
    head_.erase(0, count);
    return count;
  }
  if (!damage_.ok()) return 0;
  const size_t count = gzfread(data, 1, size, file_.get());
  int error = Z_OK;
  gzerror(file_.get(), &error);
  if (error == Z_ERRNO) return ErrnoError("cannot read " + path_.string());
  if (error != Z_OK && count == 0) {
    damage_ = absl::DataLossError(absl::StrCat(path_.string(), " is a gzip file that is ",
                                               error == Z_BUF_ERROR ? "cut short" : "damaged"));
  }
  if (progress_ == nullptr) return count;
  // A pipe has no offset.
  const z_off_t offset = gzoffset(file_.get());
  offset < 0 ? progress_->Advance(count) : progress_->AdvanceTo(offset);
  return count;
}

bool InputFile::IsPlainFile() const {
  std::error_code ignored;
  return gzdirect(file_.get()) != 0 && fs::is_regular_file(path_, ignored);
}

absl::Status InputFile::UnpackInto(File& copy, uint64_t max_bytes) {
  std::string block(1 << 16, '\0');
  while (copy.size() <= max_bytes) {
    ASSIGN_OR_RETURN(const size_t count, Read(block.data(), block.size()));
    if (count == 0) return absl::OkStatus();
    RETURN_IF_ERROR(copy.Append({block.data(), count}));
  }
  return absl::OutOfRangeError(
      absl::StrCat(path_.string(), " unpacks to more than the limit of ", FormatBytes(max_bytes)));
}

absl::StatusOr<File> InputFile::ForRandomAccess(const fs::path& scratch_folder) {
  if (IsPlainFile()) return File::Open(path_, O_RDONLY);
  ASSIGN_OR_RETURN(File copy, File::Scratch(scratch_folder));
  RETURN_IF_ERROR(UnpackInto(copy, kMaxUnpackedBytes));
  return copy;
}

bool HoldsFlightDump(const fs::path& path) { return StartsAsFlightDump(HeadOf(path)); }
bool HoldsPySpyStacks(const fs::path& path) { return StartsAsPySpyStacks(HeadOf(path)); }

bool IsNamedLikeNsightReport(const fs::path& path) {
  return path.extension() == ".nsys-rep" || path.extension() == ".qdrep";
}

std::string NsightExportCommand(const fs::path& report) {
  return "nsys export --type sqlite " + ShellWord(report.string());
}

absl::Status ForeignFileError(const fs::path& path, absl::string_view what) {
  return absl::InvalidArgumentError(
      absl::StrCat(path.string(),
                   " is no session, and no profile that planetrace reads: it seems to be ", what));
}

std::string ProfileStem(const fs::path& path) {
  const std::string name = path.filename();
  absl::string_view stem = name;
  for (const char* suffix :
       {".tmp", ".gz", ".pb", ".xplane", ".json", ".pkl", ".pickle", ".trace", ".pt", ".sqlite",
        ".sqlite3", ".speedscope", ".txt", ".raw", ".folded", ".collapsed"}) {
    if (stem != suffix) absl::ConsumeSuffix(&stem, suffix);
  }
  return std::string(stem);
}

}  // namespace planetrace
