#include "tracer/agent/exit_page.h"

#include <sys/mman.h>

#include <cstring>

#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

std::atomic<abi::ExitPage*> exit_page;
// A child of vfork or of a bare clone has the pointer too, and must not speak for its parent.
std::atomic<pid_t> exit_page_owner;

}  // namespace

void MapExitPage(int fd) {
  constexpr size_t kBytes = sizeof(abi::ExitPage);
  if (syscall(SYS_lseek, fd, 0, SEEK_END) < static_cast<long>(kBytes)) return;
  void* const fresh = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (fresh == MAP_FAILED) return;
  madvise(fresh, kBytes, MADV_DONTFORK);
  abi::ExitPage* const old = OwnExitPage();
  if (old == nullptr) {
    exit_page = static_cast<abi::ExitPage*>(fresh);
    exit_page_owner = getpid();
    return;
  }
  if (old->exception_state != abi::ExceptionState::kNone) memcpy(fresh, old, kBytes);
  static_cast<abi::ExitPage*>(fresh)->lives_on = 0;
  // It takes the old one's address, since a thread of the job may be about to write there.
  if (mremap(fresh, kBytes, kBytes, MREMAP_MAYMOVE | MREMAP_FIXED, old) == MAP_FAILED) {
    munmap(fresh, kBytes);
  }
}

abi::ExitPage* OwnExitPage() {
  const pid_t owner = exit_page_owner;
  if (owner == 0 || owner != getpid()) return nullptr;
  // The child of a bare clone into a new pid namespace is pid 1 as well, but lacks the mapping.
  const KeepErrno keep_errno;
  const bool is_mapped = owner != 1 || madvise(exit_page, sizeof(abi::ExitPage), MADV_NORMAL) == 0;
  return is_mapped ? exit_page.load() : nullptr;
}

void AnnounceExitCode(int status) {
  abi::ExitPage* const page = OwnExitPage();
  if (page == nullptr) return;
  page->exit_code = static_cast<uint8_t>(status);
  page->has_exit_code = 1;
}

void AnnounceLivingOn(bool lives_on) {
  if (abi::ExitPage* const page = OwnExitPage()) page->lives_on = lives_on ? 1 : 0;
}

void ResetExitPageAfterFork() { exit_page_owner = 0; }

}  // namespace planetrace::agent
