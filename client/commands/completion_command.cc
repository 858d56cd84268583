// The scripts know no flags: they ask the program, so they are never out of date.

#include <CLI/CLI.hpp>
#include <map>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "client/commands/command.h"
#include "client/commands/terminal.h"
#include "proto/base/contract.h"

namespace planetrace {
namespace {

constexpr char kBashCompletion[] = R"sh(_planetrace() {
  mapfile -t COMPREPLY < <(planetrace completion --words -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _planetrace planetrace
)sh";

constexpr char kZshCompletion[] = R"sh(#compdef planetrace
_planetrace() {
  local -a found=(${(f)"$(planetrace completion --words -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (($#found)); then compadd -a found; else _files; fi
}
if [[ $funcstack[1] == _planetrace ]]; then _planetrace "$@"; else compdef _planetrace planetrace; fi
)sh";

constexpr char kFishCompletion[] = R"sh(function __planetrace_words
    set -l current (commandline -ct)
    planetrace completion --words -- (commandline -opc)[2..] "$current" 2>/dev/null
end
complete -c planetrace -f -n __planetrace_words -a '(__planetrace_words)'
)sh";

struct CompletionFlags {
  std::vector<std::string> operands;
  bool words = false;
};

// The parser describes an option with fixed choices as "{a,b}".
std::vector<std::string> ChoicesOf(const CLI::Option& option) {
  const std::vector<std::string> parts =
      absl::StrSplit(option.get_type_name(), absl::ByAnyChar("{}"));
  if (parts.size() < 2) return {};
  return absl::StrSplit(parts[1], ',');
}

// The completions of the last word of `typed`. With none, the shell offers file names.
std::vector<std::string> CandidatesAfter(const CLI::App& parser,
                                         const std::vector<std::string>& typed) {
  std::vector<std::string> candidates;
  const CLI::App* command = &parser;
  for (const CLI::App* one : parser.get_subcommands([](const CLI::App*) { return true; })) {
    if (typed.size() == 1) candidates.push_back(one->get_name());
    if (typed.size() > 1 && one->get_name() == typed[0]) command = one;
  }
  if (std::find(typed.begin(), typed.end() - 1, "--") != typed.end() - 1) return {};
  if (typed.size() > 1 && absl::StartsWith(typed.end()[-2], "-")) {
    const CLI::Option* option = command->get_option_no_throw(typed.end()[-2]);
    if (option != nullptr && option->get_items_expected_max() > 0) return ChoicesOf(*option);
  }
  if (!absl::StartsWith(typed.back(), "-")) return candidates;
  for (const CLI::Option* option : command->get_options()) {
    for (const std::string& name : option->get_lnames()) candidates.push_back("--" + name);
  }
  return candidates;
}

int Complete(const CLI::App& parser, const CompletionFlags& flags) {
  if (flags.words) {
    for (const std::string& candidate : CandidatesAfter(parser, flags.operands)) {
      if (absl::StartsWith(candidate, flags.operands.back())) PrintResult(candidate);
    }
    return kExitComplete;
  }
  const std::map<std::string, const char*> scripts = {
      {"bash", kBashCompletion}, {"zsh", kZshCompletion}, {"fish", kFishCompletion}};
  const auto script = scripts.find(flags.operands[0]);
  if (script == scripts.end() || flags.operands.size() > 1) {
    return UsageError("completion takes one of bash, zsh and fish");
  }
  PrintVerbatim(script->second);
  return kExitComplete;
}

}  // namespace

void AddCompletionCommand(Program& program) {
  auto flags = std::make_shared<CompletionFlags>();
  Command(program, "completion", "Print the completion script for bash, zsh or fish",
          "  source <(planetrace completion bash)\n  planetrace completion fish | source")
      .Operands("SHELL", flags->operands)
      .Flag("--words", flags->words, "For the scripts: complete the last of the words after --")
      .Run([flags, &program] { return Complete(program.parser, *flags); });
}

}  // namespace planetrace
