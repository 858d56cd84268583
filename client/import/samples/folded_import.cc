#include "client/import/samples/folded_import.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/import/samples/sample_import.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kMaxFoldedLineBytes = 8 << 20;

struct FoldedLine {
  absl::string_view stack;  // Empty for a thread that had no frames.
  uint64_t count = 0;
};

std::optional<FoldedLine> SplitFoldedLine(absl::string_view line) {
  line = absl::StripTrailingAsciiWhitespace(line);
  const size_t space = line.find_last_of(" \t");
  FoldedLine folded{absl::StripAsciiWhitespace(line.substr(0, space))};
  if (space == absl::string_view::npos ||
      !absl::SimpleAtoi(line.substr(space + 1), &folded.count)) {
    return std::nullopt;
  }
  return folded;
}

// With `-o /dev/stdout`, py-spy's own messages come among the stacks.
bool IsFoldedRemark(absl::string_view line) {
  line = absl::StripAsciiWhitespace(line);
  return line.empty() || line[0] == '#' || absl::StartsWith(line, "py-spy> ");
}

// From "f (train.py:12)", "f (train.py)" or "f". A file's name may have parentheses of its own.
StackFrame ParseFoldedFrame(absl::string_view text) {
  size_t open = text.size();
  for (int depth = 0; open > 0 && (depth > 0 || open == text.size());) {
    --open;
    depth += text[open] == ')' ? 1 : text[open] == '(' ? -1 : 0;
  }
  if (open == 0 || text[open] != '(' || text[open - 1] != ' ' || text.back() != ')') {
    return SampledFrame(text, "", 0);
  }
  absl::string_view file = text.substr(open + 1, text.size() - open - 2);
  int64_t line = 0;
  if (const size_t colon = file.rfind(':');
      colon != absl::string_view::npos && absl::SimpleAtoi(file.substr(colon + 1), &line)) {
    file = file.substr(0, colon);
  }
  return SampledFrame(text.substr(0, open - 1), file, line);
}

// Takes the frames of processes, each a child of the one before, and of the thread.
SampledThread TakeSampledThread(absl::string_view& stack) {
  SampledThread thread;
  const auto take = [&](size_t size) { stack.remove_prefix(std::min(size + 1, stack.size())); };
  while (absl::StartsWith(stack, "process ")) {
    // A command line may have semicolons, and quotes too.
    size_t end = std::min(stack.find("\";process "), stack.find("\";thread ("));
    if (end == absl::string_view::npos) end = stack.rfind("\";");
    const size_t size = end == absl::string_view::npos ? stack.size() : end + 1;
    if (!ReadProcessFrame(stack.substr(0, size), thread)) break;
    take(size);
  }
  const absl::string_view first = stack.substr(0, stack.find(';'));
  if (ReadThreadFrame(first, thread)) take(first.size());
  return thread;
}

class FoldedReader {
 public:
  explicit FoldedReader(InputFile& input) : input_(input), samples_(input.path()) {}

  absl::StatusOr<std::vector<ImportedHost>> Read() && {
    std::string line;
    std::string block(1 << 16, '\0');
    while (true) {
      ASSIGN_OR_RETURN(const size_t size, input_.Read(block.data(), block.size()));
      if (size == 0) break;
      for (absl::string_view rest(block.data(), size); !rest.empty();) {
        const absl::string_view part = rest.substr(0, rest.find_first_of("\r\n"));
        if (line.size() <= kMaxFoldedLineBytes) line.append(part.data(), part.size());
        if (part.size() == rest.size()) break;
        RETURN_IF_ERROR(AddLine(line));
        line.clear();
        line_number_ += rest[part.size()] == '\n' ? 1 : 0;
        rest.remove_prefix(part.size() + 1);
      }
    }
    // A line that lost its end can still end in a number, as "process 41" does.
    const std::optional<FoldedLine> last = SplitFoldedLine(line);
    const bool is_cut =
        !IsFoldedRemark(line) &&
        (!last || (has_files_ && !absl::EndsWith(last->stack, ")") && !last->stack.empty()));
    if (!is_cut && input_.damage().ok()) RETURN_IF_ERROR(AddLine(line));
    return std::move(*this).Finish(is_cut);
  }

 private:
  absl::Status AddLine(absl::string_view line) {
    // Files that were joined have a mark each.
    absl::ConsumePrefix(&line, kByteOrderMark);
    if (IsFoldedRemark(line)) return absl::OkStatus();
    std::optional<FoldedLine> folded = SplitFoldedLine(line);
    if (!folded || line.size() > kMaxFoldedLineBytes) {
      if (bad_lines_++ == 0) first_bad_line_ = line_number_;
      return absl::OkStatus();
    }
    has_files_ = has_files_ || absl::EndsWith(folded->stack, ")");
    const SampledThread thread = TakeSampledThread(folded->stack);
    frames_.clear();
    for (const absl::string_view frame : absl::StrSplit(folded->stack, ';', absl::SkipEmpty())) {
      if (frames_.size() < kMaxSampledDepth) frames_.push_back(ParseFoldedFrame(frame));
    }
    return samples_.Add(thread, frames_, folded->count,
                        static_cast<double>(folded->count) * kAssumedSampleNs);
  }

  absl::StatusOr<std::vector<ImportedHost>> Finish(bool is_cut) && {
    const std::string path = input_.path();
    std::string cut = MessageOf(input_.damage());
    if (cut.empty() && is_cut) cut = absl::StrCat(path, " is cut short in line ", line_number_);
    if (samples_.empty()) {
      return absl::DataLossError(cut.empty() ? path + " is folded stacks with no samples" : cut);
    }
    if (!cut.empty()) samples_.Lose(cut + ", and what followed is lost");
    if (bad_lines_ > 0) {
      samples_.Lose(absl::StrCat(path, " has ", Plural(bad_lines_, "line"),
                                 " with no stack and count, from line ", first_bad_line_, " on"));
    }
    samples_.Note(kAssumedRateNote);
    return std::move(samples_).Finish();
  }

  InputFile& input_;
  SampleImport samples_;
  std::vector<StackFrame> frames_;
  bool has_files_ = false;  // Its frames are py-spy's, which end in a parenthesis.
  uint64_t line_number_ = 1;
  uint64_t bad_lines_ = 0;
  uint64_t first_bad_line_ = 0;
};

bool StartsAsStacks(absl::string_view head, bool of_any_tool) {
  static const LazyRE2 kJson = {R"(^\s*(\{|\[\s*([\[\]{"\d]|$)))", RE2::Latin1};
  static const LazyRE2 kPythonFrame = {R"(\S \([^;]*(\.py|>)(:\d+)?\)(;|\s+\d+\s*$))", RE2::Latin1};
  static const LazyRE2 kOtherStack = {R"(^[^;]+(;[^;\s\d][^;]*)+[^;,]\s+\d+\s*$)", RE2::Latin1};
  const auto has = [](absl::string_view text, const LazyRE2& pattern) {
    return RE2::PartialMatch({text.data(), text.size()}, *pattern);
  };
  if (has(head, kJson)) return false;
  size_t stacks = 0;
  size_t others = 0;
  const std::vector<absl::string_view> lines = absl::StrSplit(head, absl::ByAnyChar("\r\n"));
  for (const absl::string_view& line : lines) {
    if (IsFoldedRemark(line)) continue;
    // The head may end within its last line.
    const bool may_be_whole = SplitFoldedLine(line).has_value();
    const bool is_last = &line == &lines.back();
    if ((may_be_whole || is_last) &&
        (has(line, kPythonFrame) || (of_any_tool && has(line, kOtherStack)))) {
      ++stacks;
    } else if (!may_be_whole && !is_last) {
      ++others;
    }
  }
  return stacks > 0 && others <= stacks;
}

}  // namespace

bool StartsAsFoldedStacks(absl::string_view head) { return StartsAsStacks(head, true); }
bool StartsAsPySpyStacks(absl::string_view head) { return StartsAsStacks(head, false); }

absl::StatusOr<std::vector<ImportedHost>> ConvertFoldedStacks(InputFile& input) {
  return FoldedReader(input).Read();
}

}  // namespace planetrace
