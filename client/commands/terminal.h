// Results go to standard output; progress and diagnostics go to standard error.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace planetrace {

class Session;

// Call this first. A write that fails then returns an error, and a signal leaves no files behind.
// A program that this one starts still gets the descriptors and signals that this one got.
void PrepareProcess();
// Call this last. Returns the exit code, which is 1 if standard output did not take all results.
int FinishOutput(int exit_code);

// Like ignoring the signal, except that a program that this one starts does not inherit it.
void SurviveSignal(int number);

// Text for standard output as it is, such as JSON.
void PrintVerbatim(absl::string_view text);

// One line, made safe for a terminal.
void PrintResult(absl::string_view line);
void PrintDiagnostic(absl::string_view line);
// Lines about hosts and processes, those that are alike folded into one, each after `prefix`.
void PrintFolded(const std::vector<std::string>& lines, absl::string_view prefix = "");

// These print the message and return the exit code.
int Failure(const absl::Status& status);
int UsageError(absl::string_view message);

// Prints what the session lacks, and returns the exit code of a command that has used it.
int ReportShortfalls(const Session& session);

// With more hosts than this, a table has one row for all that are alike.
inline constexpr int kMostHostsInTable = 16;

// Prints rows in aligned columns. `alignment` has an 'l' or an 'r' for each column.
void PrintTable(const std::vector<std::vector<std::string>>& rows, absl::string_view alignment);

}  // namespace planetrace
