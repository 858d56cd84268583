#include "client/commands/command.h"

#include <CLI/CLI.hpp>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/commands/terminal.h"
#include "proto/base/contract.h"
#include "proto/base/file.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

template <typename Value>
Value ValueOrThrow(const std::string& names, absl::StatusOr<Value> parsed) {
  if (!parsed.ok()) throw CLI::ValidationError(names, MessageOf(parsed.status()));
  return *parsed;
}

class UsageFormatter : public CLI::Formatter {
 public:
  explicit UsageFormatter(std::string operands) : operands_(std::move(operands)) {}
  std::string make_usage(const CLI::App* /*app*/, std::string name) const override {
    return absl::StrCat("Usage: ", name, " [OPTIONS] ", operands_, "\n");
  }

 private:
  std::string operands_;
};

bool StandsForPath(absl::string_view placeholder) {
  placeholder = absl::StripSuffix(placeholder, "...");
  return placeholder == "PATH" || placeholder == "FILE" || placeholder == "DIR" ||
         placeholder == "LOGDIR" || placeholder == "INPUT";
}

std::string WhyNotLocal(const std::string& path) { return MessageOf(CheckLocalPath(path)); }

CLI::Option* LastOption(CLI::App* app) { return app->get_options().back(); }

}  // namespace

Command::Command(Program& program, const std::string& name, const std::string& summary,
                 const std::string& examples)
    : program_(&program), app_(program.parser.add_subcommand(name, summary)) {
  app_->footer("Examples:\n" + examples);
}

Command& Command::Flag(const std::string& names, bool& target, const std::string& help) {
  app_->add_flag(names, target, help);
  return *this;
}

Command& Command::Option(const std::string& names, std::string& target, const std::string& help) {
  app_->add_option(names, target, help);
  return *this;
}

Command& Command::Option(const std::string& names, int& target, const std::string& help) {
  app_->add_option(names, target, help)->type_name("N");
  return *this;
}

Command& Command::Option(const std::string& names, std::vector<std::string>& target,
                         const std::string& help) {
  app_->add_option(names, target, help)->allow_extra_args(false);
  return *this;
}

Command& Command::Option(const std::string& names, std::optional<absl::Duration>& target,
                         const std::string& help) {
  app_->add_option_function<std::string>(
      names,
      [&target, names](const auto& text) { target = ValueOrThrow(names, ParseDuration(text)); },
      help);
  return Placeholder("TIME");
}

Command& Command::Bytes(const std::string& names, uint64_t& target, const std::string& help) {
  app_->add_option_function<std::string>(
      names, [&target, names](const auto& text) { target = ValueOrThrow(names, ParseBytes(text)); },
      help);
  return Placeholder("SIZE");
}

// Operands are taken from the words that CLI11 leaves over, since its own positional arguments
// would read "[::1]" as a list.
Command& Command::Operands(const std::string& usage, std::vector<std::string>& target) {
  app_->allow_extras()->formatter(std::make_shared<UsageFormatter>(usage));
  operands_ = &target;
  operand_usage_ = usage;
  return *this;
}

Command& Command::Rest(const std::string& usage, std::vector<std::string>& target) {
  app_->prefix_command();
  return Operands(usage, target);
}

void Command::CollectOperands() const {
  std::vector<std::string>& words = *operands_ = app_->remaining();
  const bool is_rest = app_->get_prefix_command();
  for (const std::string& word : words) {
    if (word.size() > 1 && word[0] == '-') throw CLI::ValidationError("unknown option " + word);
    if (is_rest) break;
  }
  if (const auto& tail = program_->after_dashes) {
    if (is_rest && !words.empty()) words.emplace_back("--");
    words.insert(words.end(), tail->begin(), tail->end());
  }
  for (const std::string& word : words) {
    const std::string why = StandsForPath(operand_usage_) ? WhyNotLocal(word) : "";
    if (!why.empty()) throw CLI::ValidationError(why);
  }
  if (words.empty() && !absl::StartsWith(operand_usage_, "[")) {
    throw CLI::RequiredError(operand_usage_);
  }
}

Command& Command::Required() {
  LastOption(app_)->required();
  return *this;
}

Command& Command::OneOf(const std::vector<std::string>& choices) {
  LastOption(app_)->transform(CLI::IsMember(choices, CLI::ignore_case))->type_name("");
  return *this;
}

Command& Command::Between(int min, int max) {
  LastOption(app_)->check(CLI::Range(min, max).description(""));
  return *this;
}

Command& Command::Placeholder(const std::string& name) {
  LastOption(app_)->type_name(name);
  if (StandsForPath(name)) LastOption(app_)->check(WhyNotLocal);
  return *this;
}

Command& Command::Group(const std::string& heading) {
  app_->option_defaults()->group(heading);
  return *this;
}

void Command::Run(std::function<int()> run) {
  app_->callback([command = *this, run = std::move(run)] {
    if (command.operands_ != nullptr) command.CollectOperands();
    command.program_->exit_code = run();
  });
}

int RunProgram(int argc, char** argv, void (*add_commands)(Program&), const std::string& summary,
               const std::string& footer) {
  CLI::App parser(summary, "planetrace");
  parser.set_version_flag("--version", "planetrace " PLANETRACE_VERSION);
  parser.require_subcommand(0, 1);
  Program program{parser};
  add_commands(program);
  parser.footer(footer);

  char** const dashes = std::find(argv + 1, argv + argc, absl::string_view("--"));
  if (dashes != argv + argc) program.after_dashes.emplace(dashes + 1, argv + argc);
  try {
    parser.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    parser.exit(request, text);
    PrintVerbatim(text.str());
    return kExitComplete;
  } catch (const CLI::ParseError& error) {
    const auto chosen = parser.get_subcommands();
    return UsageError(absl::StrCat(error.what(), " (see planetrace ",
                                   chosen.empty() ? "" : chosen[0]->get_name() + " ", "--help)"));
  }
  if (!parser.get_subcommands().empty()) return program.exit_code;
  std::cerr << parser.help();
  return kExitUsage;
}

}  // namespace planetrace
