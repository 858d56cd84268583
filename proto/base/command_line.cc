#include "proto/base/command_line.h"

#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace planetrace {
namespace {

using Arguments = absl::Span<const absl::string_view>;

// "python" for "/usr/bin/python3.13t".
std::string ProgramFamily(absl::string_view program) {
  program = program.substr(program.rfind('/') + 1);
  return absl::AsciiStrToLower(program.substr(0, program.find_first_of("0123456789.")));
}

bool IsPython(absl::string_view program) {
  const std::string family = ProgramFamily(program);
  return family == "python" || family == "pypy";
}

bool IsOtherInterpreter(absl::string_view program) {
  constexpr absl::string_view kFamilies[] = {"sh",   "bash",  "dash", "zsh", "perl",
                                             "ruby", "julia", "node", "lua", "rscript"};
  return absl::c_linear_search(kFamilies, ProgramFamily(program));
}

// What Python runs, given its arguments. The text after -c is the job's code, and is left out.
std::string PythonTarget(Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const absl::string_view word = arguments[i];
    const absl::string_view next = i + 1 < arguments.size() ? arguments[i + 1] : "";
    if (word == "--") return std::string(next);
    if (word == "-" || !absl::StartsWith(word, "-")) return std::string(word);
    if (absl::StartsWith(word, "--")) {
      if (word == "--check-hash-based-pycs") ++i;
      continue;
    }
    // Short options may be run together. These take the rest of the word, or else the next one.
    const size_t at = word.find_first_of("cmWX");
    if (at == absl::string_view::npos) continue;
    const absl::string_view rest = word.substr(at + 1);
    if (word[at] == 'c') return "-c";
    if (word[at] == 'm') return absl::StrCat("-m ", rest.empty() ? next : rest);
    if (rest.empty()) ++i;
  }
  return "";
}

std::string ShortenArguments(Arguments arguments) {
  if (arguments.empty()) return "";
  std::string target;
  if (IsPython(arguments[0])) {
    target = PythonTarget(arguments.subspan(1));
  } else if (IsOtherInterpreter(arguments[0]) && arguments.size() > 1 &&
             !absl::StartsWith(arguments[1], "-")) {
    target = std::string(arguments[1]);
  }
  return absl::StrCat(arguments[0], target.empty() ? "" : " ", target);
}

std::vector<absl::string_view> WordsOf(absl::string_view text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

}  // namespace

std::string ProgramAndScript(Arguments arguments) {
  if (arguments.empty()) return "";
  // The first argument may be a process title, and many titles quote a command line, so it is cut
  // at its first option too. A path with spaces comes through unchanged.
  const std::vector<absl::string_view> words = WordsOf(arguments[0]);
  for (size_t i = 0; i < words.size(); ++i) {
    const auto head = [&] { return absl::StrJoin(words.begin(), words.begin() + i, " "); };
    if (i > 0 && words[i].size() > 1 && (words[i][0] == '-' || absl::StrContains(words[i], '='))) {
      return head();
    }
    if (i + 1 < words.size() && IsPython(words[i])) {
      return absl::StrCat(head(), i > 0 ? " " : "", ShortenArguments(Arguments(words).subspan(i)));
    }
  }
  return ShortenArguments(arguments);
}

std::string ProgramAndScriptOfText(absl::string_view command_line) {
  return ShortenArguments(WordsOf(command_line));
}

}  // namespace planetrace
