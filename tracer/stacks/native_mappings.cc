#include "tracer/stacks/native_mappings.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "tracer/abi/ticks.h"

namespace planetrace::stacks {
namespace {

// They hold a library's program headers and, as a rule, its build id.
constexpr size_t kIdentifyingBytes = 1024;
// A reading of the maps is followed by a pause of so many times its cost. The first is for a job
// that loads or generates code all the time. The second catches any change that gave no sign.
constexpr int64_t kPauseAfterChange = 100;
constexpr int64_t kPauseWithoutChange = 5000;

// Takes the text up to the next `separator`, and any run of those after it.
std::string_view TakeMapsField(std::string_view& text, char separator = ' ') {
  const std::string_view field(text.data(), std::min(text.find(separator), text.size()));
  text.remove_prefix(std::min(text.find_first_not_of(separator, field.size()), text.size()));
  return field;
}

uint64_t MapsNumber(std::string_view text, int base) {
  uint64_t number = 0;
  std::from_chars(text.begin(), text.end(), number, base);
  return number;
}

// Calls `visit(line)`, and closes `fd`. It stops at a line that is longer than any path makes it.
template <typename Visitor>
void ForEachLineAndClose(int fd, Visitor&& visit) {
  char buffer[8192];
  size_t kept = 0;
  for (long size = 0; (size = syscall(SYS_read, fd, buffer + kept, sizeof buffer - kept)) > 0;) {
    std::string_view text(buffer, kept + size);
    while (text.find('\n') != text.npos) visit(TakeMapsField(text, '\n'));
    memmove(buffer, text.data(), kept = text.size());
  }
  syscall(SYS_close, fd);
}

}  // namespace

// Makes entries of the lines of /proc/PID/maps.
class NativeMappings::Reader {
 public:
  Reader(Entry* table, char* paths) : table_(table), paths_(paths) {}
  std::span<Entry> entries() const { return {table_, count_}; }

  void AddLine(std::string_view line) {
    Entry entry{};
    entry.start = MapsNumber(TakeMapsField(line, '-'), 16);
    entry.end = MapsNumber(TakeMapsField(line), 16);
    const std::string_view permissions = TakeMapsField(line);
    entry.offset = MapsNumber(TakeMapsField(line), 16);
    TakeMapsField(line);  // The device.
    entry.inode = MapsNumber(TakeMapsField(line), 10);
    // The loader maps a file's segments in order, so the one with its header comes first.
    if (entry.inode != 0 && entry.offset == 0 && permissions.starts_with('r')) {
      header_inode_ = entry.inode;
      header_address_ = entry.start;
    }
    if (permissions.find('x') == permissions.npos || count_ == kMaxEntries) return;
    if (count_ > 0 && entry.start < table_[count_ - 1].end) return;  // It changed while being read.

    if (line == "[vdso]") {
      entry.kind = abi::Mapping::Kind::kVdso;
      entry.header_address = entry.start;
    } else if (entry.inode != 0) {
      entry.kind = abi::Mapping::Kind::kFile;
      if (entry.inode == header_inode_) entry.header_address = header_address_;
    } else {
      // Generated code must leave room for the libraries.
      if (++anonymous_count_ > kMaxEntries / 4) return;
      entry.kind = abi::Mapping::Kind::kAnonymous;
    }
    SetPath(entry, line);
    table_[count_++] = entry;
  }

 private:
  void SetPath(Entry& entry, std::string_view path) {
    constexpr std::string_view kDeleted = " (deleted)";
    entry.is_deleted = path.ends_with(kDeleted);
    if (entry.is_deleted) path.remove_suffix(kDeleted.size());
    if (path.size() > kMaxPathBytes - path_bytes_) return;
    entry.path_at = static_cast<uint32_t>(path_bytes_);
    entry.path_bytes = static_cast<uint16_t>(path.size());
    memcpy(paths_ + path_bytes_, path.data(), path.size());
    path_bytes_ += path.size();
  }

  Entry* const table_;
  char* const paths_;
  size_t count_ = 0;
  size_t anonymous_count_ = 0;
  size_t path_bytes_ = 0;
  uint64_t header_inode_ = 0;
  uint64_t header_address_ = 0;
};

NativeMappings::NativeMappings(ProcessMemory memory, int proc_fd, RecordSink& sink)
    : memory_(memory), proc_fd_(proc_fd), sink_(sink) {}

NativeMappings::~NativeMappings() {
  if (statm_fd_ >= 0) syscall(SYS_close, statm_fd_);
}

// A process's own files say nothing of its memory once its main thread has ended.
int NativeMappings::OpenInProc(const char* name) const {
  char own[32] = "/proc/thread-self/";
  strncat(own, name, sizeof own - strlen(own) - 1);
  return static_cast<int>(
      syscall(SYS_openat, proc_fd_, memory_.is_this_process() ? own : name, O_RDONLY | O_CLOEXEC));
}

// `status` has the size of the code, but costs ten times as much as `statm`.
bool NativeMappings::CodeSizeHasChanged() {
  if (statm_fd_ < 0) statm_fd_ = OpenInProc("statm");
  char text[128];
  const long size = syscall(SYS_pread64, statm_fd_, text, sizeof text, off_t{0});
  const uint64_t total_pages = MapsNumber({text, static_cast<size_t>(std::max(size, 0L))}, 10);
  if (total_pages == total_pages_) return false;
  total_pages_ = total_pages;

  const uint64_t before_kib = code_kib_;
  ForEachLineAndClose(OpenInProc("status"), [this](std::string_view line) {
    if (TakeMapsField(line, '\t') != "VmLib:") return;
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    code_kib_ = MapsNumber(line, 10);
  });
  return code_kib_ != before_kib;
}

std::string_view NativeMappings::FirstBytesOf(const Entry& entry, std::span<char> buffer) const {
  if (entry.header_address == 0) return {};
  return {buffer.data(), memory_.ReadSome(entry.header_address, buffer.data(), buffer.size())};
}

void NativeMappings::ReadMaps() {
  const int fd = OpenInProc("maps");
  if (fd < 0) return;
  Reader reader(tables_[entries_.data() == tables_[0] ? 1 : 0], paths_);
  ForEachLineAndClose(fd, [&reader](std::string_view line) { reader.AddLine(line); });
  for (Entry& entry : reader.entries()) {
    const Entry* old = Find(entry.start);
    if (old != nullptr && old->start == entry.start && old->end == entry.end &&
        old->offset == entry.offset && old->inode == entry.inode) {
      entry.first_bytes = old->first_bytes;
      entry.is_announced = old->is_announced;
    } else {
      char bytes[kIdentifyingBytes];
      entry.first_bytes = abi::Fingerprint(FirstBytesOf(entry, bytes));
    }
  }
  entries_ = reader.entries();
  may_have_changed_ = false;
}

void NativeMappings::Refresh(uint32_t tick, int64_t now_ns) {
  if (tick == tick_) return;
  tick_ = tick;
  may_have_changed_ |= CodeSizeHasChanged();
  const int64_t pause = may_have_changed_ ? kPauseAfterChange : kPauseWithoutChange;
  if (now_ns - read_ns_ < pause * read_cost_ns_) return;
  const int64_t cpu_before_ns = abi::ReadClockNs(CLOCK_THREAD_CPUTIME_ID);
  ReadMaps();
  read_cost_ns_ = abi::ReadClockNs(CLOCK_THREAD_CPUTIME_ID) - cpu_before_ns;
  read_ns_ = now_ns;
}

NativeMappings::Entry* NativeMappings::Find(uint64_t address) {
  if (entries_.empty() || address < entries_.front().start || address >= entries_.back().end) {
    return nullptr;
  }
  Entry& entry = *std::partition_point(entries_.begin(), entries_.end(),
                                       [address](const Entry& one) { return one.end <= address; });
  return entry.start <= address ? &entry : nullptr;
}

bool NativeMappings::Announce(Entry& entry) {
  if (entry.checked_tick == tick_) return true;
  char bytes[kIdentifyingBytes];
  const std::string_view first = FirstBytesOf(entry, bytes);
  if (abi::Fingerprint(first) != entry.first_bytes) {
    // An empty entry matches no address, and nothing that the next reading finds.
    entry.end = entry.start;
    may_have_changed_ = true;
    return false;
  }
  if (!entry.is_announced) {
    const bool is_elf = first.size() >= abi::kElfHeaderBytes && first.starts_with(ELFMAG);
    abi::Mapping mapping{.start = entry.start,
                         .end = entry.end,
                         .offset = entry.offset,
                         .inode = entry.inode,
                         .header = is_elf ? abi::Fingerprint({bytes, abi::kElfHeaderBytes}) : 0,
                         .path_bytes = entry.path_bytes,
                         .kind = entry.kind,
                         .is_deleted = entry.is_deleted};
    const std::string_view path(paths_ + entry.path_at, entry.path_bytes);
    if (entry.kind == abi::Mapping::Kind::kFile) {
      // A second try, after the sink had no room for the record, must not pass the file again.
      entry.was_passed = entry.was_passed || (is_elf && sink_.PassFile(mapping, path));
      mapping.lacks_file = entry.was_passed ? 0 : 1;
    }
    if (!sink_.Write(abi::RecordType::kMappings, {BytesOf(&mapping), path})) return false;
    entry.is_announced = true;
  }
  entry.checked_tick = tick_;
  return true;
}

}  // namespace planetrace::stacks
