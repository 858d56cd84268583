// A thin wrapper of CLI11, so that the subcommands need not compile its large header.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}  // namespace CLI

namespace planetrace {

// The program's command line, which its subcommands add themselves to.
struct Program {
  CLI::App& parser;
  std::optional<std::vector<std::string>> after_dashes;  // The words after the first "--".
  int exit_code = 0;
};

// Declares one subcommand. Each `target` must live as long as the function given to Run.
class Command {
 public:
  Command(Program& program, const std::string& name, const std::string& summary,
          const std::string& examples);

  // `names` is like "-o,--output".
  Command& Flag(const std::string& names, bool& target, const std::string& help);
  Command& Option(const std::string& names, std::string& target, const std::string& help);
  Command& Option(const std::string& names, int& target, const std::string& help);
  Command& Option(const std::string& names, std::vector<std::string>& target,
                  const std::string& help);
  Command& Option(const std::string& names, std::optional<absl::Duration>& target,
                  const std::string& help);
  Command& Bytes(const std::string& names, uint64_t& target, const std::string& help);

  // The words that are not options. `usage` is like "INPUT...", in brackets if they are optional.
  Command& Operands(const std::string& usage, std::vector<std::string>& target);
  // Everything from the first word that is not an option, or after "--".
  Command& Rest(const std::string& usage, std::vector<std::string>& target);

  // These apply to the option just declared.
  Command& Required();
  Command& OneOf(const std::vector<std::string>& choices);
  Command& Between(int min, int max);
  // PATH, FILE, DIR, LOGDIR and INPUT stand for local paths, here and in `usage`. For those, an
  // address such as gs://bucket is refused before the command runs.
  Command& Placeholder(const std::string& name);

  // Options declared from here on are listed under this heading.
  Command& Group(const std::string& heading);

  // `run` returns the exit code.
  void Run(std::function<int()> run);

 private:
  void CollectOperands() const;

  Program* program_;
  CLI::App* app_;
  std::vector<std::string>* operands_ = nullptr;
  std::string operand_usage_;
};

// Parses the command line, runs the subcommand that it names, and returns the exit code.
int RunProgram(int argc, char** argv, void (*add_commands)(Program&), const std::string& summary,
               const std::string& footer);

void AddRunCommand(Program& program);
void AddRecordCommand(Program& program);
void AddWhyCommand(Program& program);
void AddPsCommand(Program& program);
void AddStacksCommand(Program& program);
void AddCaptureCommand(Program& program);
void AddWatchCommand(Program& program);
void AddFetchCommand(Program& program);
void AddMergeCommand(Program& program);
void AddExportCommand(Program& program);
void AddReportCommand(Program& program);
void AddDoctorCommand(Program& program);
void AddCompletionCommand(Program& program);

}  // namespace planetrace
