#include "server/stacks/native_module.h"

#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "server/stacks/native_names.h"

namespace planetrace {
namespace {

constexpr rlim_t kMostModules = 4096;  // One user may have half of them.
// The kernel gives this id to no user.
constexpr uid_t kUserOfVdso = static_cast<uid_t>(-1);
// Of all modules together, at 100 to 500 bytes each. Beyond it, a module that holds more than a few
// forgets them.
constexpr size_t kMostCachedEntries = 1 << 17;
constexpr size_t kFewCachedEntries = 64;

std::atomic<size_t> cached_entries_of_all_modules;

// Finds the module of a file that is open already.
class ModuleRegistry {
 public:
  std::shared_ptr<NativeModule> Share(ElfFile& file, const std::string& path, uid_t user) {
    rlimit descriptors{};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    const struct stat& status = file.status();
    const Key key = user == kUserOfVdso ? Key(user, 0, 0, 0, 0, 0, path)
                                        : Key(user, status.st_dev, status.st_ino, status.st_size,
                                              status.st_mtim.tv_sec, status.st_mtim.tv_nsec, path);
    const absl::MutexLock lock(&mutex_);
    if (const auto found = modules_.find(key); found != modules_.end()) {
      if (auto module = found->second.lock()) return module;
    }
    std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
    const size_t most = std::min(kMostModules, descriptors.rlim_cur / 4);
    const size_t of_user = std::ranges::count_if(
        modules_, [user](const auto& entry) { return std::get<0>(entry.first) == user; });
    if (modules_.size() >= most || of_user >= most / 2) return nullptr;
    auto module = std::make_shared<NativeModule>(std::move(file), path, user);
    modules_[key] = module;
    return module;
  }

 private:
  // Users share no module: whoever has passed a descriptor can still make its reads fail, as by
  // setting O_DIRECT on their own copy. The path is there because frames show it.
  using Key = std::tuple<uid_t, dev_t, ino_t, off_t, time_t, int64_t, std::string>;

  absl::Mutex mutex_;
  std::map<Key, std::weak_ptr<NativeModule>> modules_ ABSL_GUARDED_BY(mutex_);
};

std::shared_ptr<const SampledFunction> NativeFunction(std::string name, const std::string& path) {
  return std::make_shared<SampledFunction>(
      SampledFunction{FrameKind::kNative, std::move(name), path});
}

}  // namespace

NativeFrame FrameOfLibrary(const std::string& path) {
  const auto library = NativeFunction(path.substr(path.rfind('/') + 1), path);
  return {library, library, RoleOfLibrary(path)};
}

std::shared_ptr<NativeModule> NativeModule::Share(UniqueFd fd, uint64_t header,
                                                  const std::string& path, uid_t user) {
  static auto& registry = *new ModuleRegistry;
  std::optional<ElfFile> file = ElfFile::Open(std::move(fd), header);
  return file ? registry.Share(*file, path, user) : nullptr;
}

std::shared_ptr<NativeModule> NativeModule::ShareVdso(uint64_t header) {
  const auto* vdso = reinterpret_cast<const Elf64_Ehdr*>(getauxval(AT_SYSINFO_EHDR));
  if (vdso == nullptr) return nullptr;
  const size_t size = vdso->e_shoff + size_t{vdso->e_shnum} * vdso->e_shentsize;
  UniqueFd copy(memfd_create("vdso", MFD_CLOEXEC));
  if (write(copy.get(), vdso, size) != static_cast<ssize_t>(size)) return nullptr;
  return Share(std::move(copy), header, "[vdso]", kUserOfVdso);
}

NativeModule::NativeModule(ElfFile file, const std::string& path, uid_t user)
    : file_(std::move(file)), user_(user), library_(FrameOfLibrary(path)) {}

NativeModule::~NativeModule() { cached_entries_of_all_modules -= cached_entries_; }

void NativeModule::MakeRoomForEntry() {
  ++cached_entries_;
  if (++cached_entries_of_all_modules > kMostCachedEntries && cached_entries_ > kFewCachedEntries) {
    instructions_ = {};
    frames_ = {};
    cached_entries_of_all_modules -= std::exchange(cached_entries_, 1) - 1;
  }
}

NativeModule::Instruction NativeModule::InstructionAt(uint64_t address) {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = instructions_.find(address); found != instructions_.end()) {
    return found->second;
  }
  Instruction instruction{.call = CallBefore(file_, address + 1)};
  if (const std::optional<FrameDescription> description = FindFrameDescription(file_, address)) {
    instruction.function_start = description->start;
    instruction.rule = FrameRuleAt(*description, address);
  }
  MakeRoomForEntry();
  return instructions_[address] = instruction;
}

void NativeModule::LoadExports() {
  if (exports_) return;
  interpreter_loop_ = exports_.emplace(file_, SHT_DYNSYM, user_).AddressOf(kInterpreterLoopSymbol);
  if (interpreter_loop_) library_.role = CodeRole::kInterpreter;
}

std::optional<uint64_t> NativeModule::InterpreterLoop() {
  const absl::MutexLock lock(&mutex_);
  LoadExports();
  return interpreter_loop_;
}

NativeFrame NativeModule::Name(uint64_t address, std::optional<uint64_t> function_start) {
  LoadExports();
  std::optional<SymbolTable::Symbol> symbol = exports_->At(address, function_start);
  if (!symbol) {
    if (!symbols_) symbols_.emplace(file_, SHT_SYMTAB, user_);
    symbol = symbols_->At(address, function_start);
  }
  NativeFrame frame = library_;
  // The tables are of what the file was, and the name is of what it is now.
  if (file_.HasBeenWrittenTo()) return frame;
  const SampledFunction& library = *library_.library;
  if (symbol) {
    frame.function = NativeFunction(ShortFunctionName(symbol->name), library.file);
    frame.role = RoleOfFunction(symbol->name, frame.function->name, library_.role);
    frame.has_symbol = true;
  } else if (function_start) {
    frame.function =
        NativeFunction(absl::StrCat(library.name, "+0x", absl::Hex(*function_start)), library.file);
  }
  return frame;
}

NativeFrame NativeModule::FrameAt(uint64_t address) {
  const std::optional<uint64_t> function_start = InstructionAt(address).function_start;
  const absl::MutexLock lock(&mutex_);
  const uint64_t key = function_start.value_or(address);
  if (const auto found = frames_.find(key); found != frames_.end()) return found->second;
  NativeFrame frame = Name(address, function_start);
  MakeRoomForEntry();
  return frames_[key] = std::move(frame);
}

}  // namespace planetrace
