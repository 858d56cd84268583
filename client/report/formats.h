// Writes a report in each format. Names come from the job, so each format escapes them: none may
// act as a terminal's control code, a spreadsheet's formula or a page's markup.
#pragma once

#include "client/export/output_file.h"
#include "client/report/report.h"

namespace planetrace::report {

void WriteText(const Report& report, OutputFile& output);
// What `why` prints: the findings of a summary on one screen, in lines of at most `width`.
void WriteBrief(const Report& report, size_t width, OutputFile& output);
void WriteCsv(const Report& report, OutputFile& output);
void WriteJson(const Report& report, OutputFile& output);
// Drops the smallest rows until the page is under 5 MB.
void WriteHtml(Report report, OutputFile& output);

// At most about `max_bytes`, with "..." in the middle.
std::string Abridge(const std::string& text, size_t max_bytes);

}  // namespace planetrace::report
