// One line on a terminal that shows the progress of slow work. Pipes and logs never get it.
#pragma once

#include <string>

namespace planetrace {

// Whether standard error is a terminal that can redraw a line.
bool IsTerminalLive();

// Cuts a line to the terminal's width, since one that wrapped could not be erased.
std::string FitToTerminal(const std::string& line);

// Shows every Progress from now on, or stops showing them.
void ShowProgress(bool is_shown);

// Makes way for other text. The line comes back when work next advances.
void EraseProgress();

}  // namespace planetrace
