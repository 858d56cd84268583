#include "tracer/agent/io_totals.h"

#include <charconv>

#include "tracer/agent/exit_page.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr char kOwnIoFile[] = "/proc/self/io";
constexpr uint32_t kLeastIoPauseMs = 80;

}  // namespace

bool CanReadIoTotals() { return access(kOwnIoFile, R_OK) == 0; }

void PublishIoTotals() {
  abi::ExitPage* const page = OwnExitPage();
  const auto now_ms = static_cast<uint32_t>(NowMs());
  if (page == nullptr || now_ms - page->io_ms < kLeastIoPauseMs) return;
  char buffer[512];
  const std::string_view text(buffer, ReadSmallFile(kOwnIoFile, buffer, sizeof buffer));
  page->io_ms = 0;
  for (size_t i = 0; i < std::size(abi::kIoKeys); ++i) {
    const size_t key_at = text.find(abi::kIoKeys[i]);
    const size_t number_at = key_at + abi::kIoKeys[i].size() + 1;
    if (key_at == text.npos || number_at >= text.size()) return;
    uint64_t bytes = 0;
    std::from_chars(buffer + number_at, buffer + text.size(), bytes);
    page->io_bytes[i] = bytes;
  }
  page->io_ms = now_ms;
}

}  // namespace planetrace::agent
