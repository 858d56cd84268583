#pragma once

namespace planetrace {

inline constexpr char kNoHistoryReason[] =
    "its daemon keeps no history: start planetraced with --history 5min";

}  // namespace planetrace
