#include <fcntl.h>
#include <gmock/gmock.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include <random>

#include "absl/strings/match.h"
#include "absl/synchronization/notification.h"
#include "server/agents/passed_files.h"
#include "server/stacks/native_names.h"
#include "server/stacks/splicer.h"
#include "server/stacks/unwinder.h"
#include "tests/support/record_bytes.h"

namespace planetrace {
namespace {

TEST(NativeNames, LoseParametersTemplatesAndCloneSuffixes) {
  const std::pair<const char*, const char*> cases[] = {
      {"deflate", "deflate"},
      {"_PyEval_EvalFrameDefault.cold", "_PyEval_EvalFrameDefault"},
      {"memcpy@@GLIBC_2.14", "memcpy"},
      {"_ZN2at6native5addmmERKNS_6TensorE.isra.0", "at::native::addmm"},
      {"_ZNSt6vectorIiSaIiEE9push_backERKi", "std::vector::push_back"},
      {"_ZN1a12_GLOBAL__N_14workEv", "a::work"},
      {"_ZNK1a1FclEi", "a::F::operator()"},
      {"_ZZ4mainENKUlvE_clEv", "main::{lambda}::operator()"},
      {"_ZN4core3ptr13drop_in_place17h0123456789abcdefE", "core::ptr::drop_in_place"},
      {"_ZN1a1bI!", "a::b"},
      {"_Z", "_Z"}};
  for (const auto& [symbol, name] : cases) EXPECT_EQ(ShortFunctionName(symbol), name);
}

TEST(NativeNames, KnowTheInterpreterAndTheRuntimeByTheirPaths) {
  for (const char* path : {"/usr/bin/python3.11", "/lib/libpython3.13t.so.1.0",
                           "/lib/python3.12/lib-dynload/math.so", "/lib/libplanetrace.so"}) {
    EXPECT_EQ(RoleOfLibrary(path), CodeRole::kInterpreter) << path;
  }
  for (const char* path : {"/lib/libc.so.6", "/lib/libm-2.28.so", "/lib/ld-linux.so.2", "[vdso]"}) {
    EXPECT_EQ(RoleOfLibrary(path), CodeRole::kRuntime) << path;
  }
  for (const char* path :
       {"/lib/libcuda.so.1", "/python3.11/libtorch_python.so", "/lib/libc10.so"}) {
    EXPECT_EQ(RoleOfLibrary(path), CodeRole::kWork) << path;
  }
}

TEST(NativeNames, StayShortForASymbolThatDoublesWithEachArgument) {
  std::string symbol = "_Z1f1AIiiE";
  for (char level = '0'; level <= '9'; ++level) {
    symbol += std::string("S_IS") + level + "_S" + level + "_E";
  }
  EXPECT_EQ(ShortFunctionName(symbol), "f");
  EXPECT_LE(ShortFunctionName("_Z1f" + std::string(8000, 'P')).size(), 160U);
}

// A small library that is on every machine.
std::string ReadLoader() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* found) {
        if (absl::StrContains(object->dlpi_name, "/ld-")) {
          *static_cast<std::string*>(found) = object->dlpi_name;
        }
        return 0;
      },
      &path);
  return ReadFile(path, 16 << 20).value();
}

UniqueFd FileWith(const std::string& content) {
  UniqueFd fd(memfd_create("library", MFD_CLOEXEC));
  EXPECT_EQ(write(fd.get(), content.data(), content.size()), std::ssize(content));
  return fd;
}

constexpr uint64_t kLoadedAt = 1 << 30;

MappedFile MappingOf(const std::string& content) {
  return {{.start = kLoadedAt,
           .end = kLoadedAt + content.size(),
           .header = abi::Fingerprint(content.substr(0, abi::kElfHeaderBytes)),
           .kind = abi::Mapping::Kind::kFile},
          "/lib/libx.so"};
}

StackCopy RandomStack(std::mt19937& random, size_t file_bytes) {
  constexpr uint64_t kSp = uint64_t{1} << 40;
  const auto up_the_stack = [&] { return kSp + random() % 256 * 8; };
  StackCopy stack{{.registers = {kLoadedAt + random() % file_bytes, kSp, up_the_stack(), 0},
                   .copied_bytes = 2048}};
  for (uint16_t index = 0; index < 256; index += 1 + random() % 16) {
    stack.words.emplace_back(index,
                             random() % 3 ? kLoadedAt + random() % file_bytes : up_the_stack());
  }
  return stack;
}

TEST(NativeUnwinding, SurvivesDamagedFilesAndRandomStacks) {
  const std::string sound = ReadLoader();
  const ElfFile file = ElfFile::Open(FileWith(sound), MappingOf(sound).mapping.header).value();
  const size_t frames_at = file.FindSegment(PT_GNU_EH_FRAME)->p_offset;
  std::mt19937 random(1);
  size_t with_function = 0;
  for (int round = 0; round < 60; ++round) {
    std::string content = sound;
    // In turn: the headers and symbols, the call frame information, and the section headers.
    const size_t begins[] = {0, frames_at, content.size() - 2048};
    const size_t begin = begins[round % 3];
    const size_t bytes = round % 3 == 1 ? content.size() - begin : 2048;
    for (size_t i = 0; i < bytes * round / 1000; ++i) {
      content[begin + random() % bytes] = static_cast<char>(random());
    }
    const UniqueFd fd = FileWith(content);
    AddressSpace space({.open = [&](const MappedFile&) { return UniqueFd(dup(fd.get())); }});
    space.Add(MappingOf(content));
    for (int stack = 0; stack < 20; ++stack) {
      if (stack == 15) {
        EXPECT_EQ(ftruncate(fd.get(), static_cast<off_t>(random() % content.size())), 0);
      }
      const NativeTrace trace = Unwind(space, RandomStack(random, content.size()));
      ASSERT_FALSE(trace.frames.empty());
      with_function += trace.frames[0].function != trace.frames[0].library;
    }
  }
  EXPECT_GT(with_function, 100U);
}

TEST(NativeUnwinding, ReadsOnlyARegularFileWithTheMappedHeader) {
  const std::string content = ReadLoader();
  const uint64_t header = MappingOf(content).mapping.header;
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const UniqueFd writing_end(ends[1]);
  EXPECT_EQ(NativeModule::Share(UniqueFd(ends[0]), header, "x", 1), nullptr);
  EXPECT_EQ(NativeModule::Share(UniqueFd(open("/dev/zero", O_RDONLY)), header, "x", 1), nullptr);
  EXPECT_EQ(NativeModule::Share(FileWith(content), header + 2, "x", 1), nullptr);

  const UniqueFd fd = FileWith(content);
  auto module = NativeModule::Share(UniqueFd(dup(fd.get())), header, "x", 1);
  ASSERT_NE(module, nullptr);
  EXPECT_EQ(NativeModule::Share(UniqueFd(dup(fd.get())), header, "x", 1), module);
  const std::weak_ptr<NativeModule> released = std::exchange(module, nullptr);
  EXPECT_TRUE(released.expired());
}

TEST(NativeUnwinding, NoUsersFileStandsInForAnothersOrForTheVdso) {
  const std::string content = ReadLoader();
  const UniqueFd fd = FileWith(content);
  const auto share = [&](const char* path, uid_t user) {
    return NativeModule::Share(UniqueFd(dup(fd.get())), MappingOf(content).mapping.header, path,
                               user);
  };
  const auto first = share("[vdso]", 1);
  ASSERT_NE(first, nullptr);
  EXPECT_NE(share("[vdso]", 2), first);
  const auto* vdso = reinterpret_cast<const char*>(getauxval(AT_SYSINFO_EHDR));
  if (vdso == nullptr) GTEST_SKIP() << "this kernel maps no vDSO";
  const uint64_t header = abi::Fingerprint({vdso, abi::kElfHeaderBytes});
  const auto real = NativeModule::ShareVdso(header);
  EXPECT_NE(real, first);
  EXPECT_EQ(NativeModule::ShareVdso(header), real);
}

TEST(NativeUnwinding, OneUserCannotTakeAllModules) {
  const std::string content = ReadLoader();
  const UniqueFd fd = FileWith(content);
  const auto share = [&](size_t name, uid_t user) {
    return NativeModule::Share(UniqueFd(dup(fd.get())), MappingOf(content).mapping.header,
                               std::to_string(name), user);
  };
  std::vector<std::shared_ptr<NativeModule>> held;
  while (auto module = share(held.size(), 1)) held.push_back(std::move(module));
  EXPECT_NE(share(0, 2), nullptr);
}

TEST(NativeUnwinding, RefusesCallFrameInformationThatWouldTakeMuchMemory) {
  std::string content = ReadLoader();
  const auto open_content = [&] {
    return ElfFile::Open(FileWith(content), MappingOf(content).mapping.header).value();
  };
  const ElfFile sound = open_content();
  uint64_t address = 0;
  std::optional<FrameDescription> found;
  while (!found || found->instructions.size() < 64)
    found = FindFrameDescription(sound, address += 64);
  const size_t at = content.find(found->instructions);
  const size_t size = found->instructions.size();
  // Nothing; an undefined register 2^28 - 1; and states that are remembered but never restored.
  for (std::string start :
       {std::string(), std::string("\x07\xff\xff\xff\x7f"), std::string(64, '\x0a')}) {
    const bool is_modest = start.empty();
    start.resize(size);
    content.replace(at, size, start);
    EXPECT_EQ(FindFrameDescription(open_content(), address).has_value(), is_modest);
  }
}

std::string SampleWithNative(const std::string& native) {
  return BytesOf(abi::ThreadSample{.native_bytes = static_cast<uint32_t>(native.size())}) + native;
}

TEST(NativeUnwinding, RefusesMalformedRecords) {
  using abi::RecordType;
  UnwindQueue queue(FileSource{});
  const std::string head = BytesOf(abi::NativeStack{});
  const std::string unsorted = BytesOf(abi::StackWord(2, 1)) + BytesOf(abi::StackWord(1, 1));
  for (const std::string& native : {head.substr(8), head + "x", head + unsorted,
                                    head + std::string(8 * (abi::kMaxStackWords + 1), '\0')}) {
    EXPECT_FALSE(queue.Push(RecordType::kThreadSample, SampleWithNative(native)));
  }
  EXPECT_FALSE(queue.Push(RecordType::kMappings, BytesOf(abi::RecordHead{})));
  EXPECT_FALSE(queue.Push(RecordType::kMappings, BytesOf(abi::Mapping{.start = 2, .end = 1})));
  EXPECT_FALSE(queue.Push(RecordType::kMappings, BytesOf(abi::Mapping{.end = 1, .path_bytes = 1})));
  EXPECT_FALSE(queue.Pop(/*may_wait=*/true));
}

TEST(NativeUnwinding, AFileThatHangsHoldsUpNobodyAndRecordsKeepTheirOrder) {
  using abi::RecordType;
  const auto disk = std::make_shared<absl::Notification>();
  UnwindQueue queue({.open = [disk](const MappedFile&) {
    disk->WaitForNotification();
    return UniqueFd();
  }});
  const std::string sample = SampleWithNative(BytesOf(abi::NativeStack{{.pc = kLoadedAt}}));
  ASSERT_TRUE(queue.Push(RecordType::kMappings, BytesOf(MappingOf("x").mapping)));
  ASSERT_TRUE(queue.Push(RecordType::kThreadSample, sample));
  ASSERT_TRUE(queue.Push(RecordType::kThreadSample, sample));
  ASSERT_TRUE(queue.Push(RecordType::kPythonFunction, std::string(5 << 20, 'x')));
  // Too much is waiting now, so the samples go on without their native frames.
  for (int i = 0; i < 2; ++i) EXPECT_FALSE(queue.Pop(/*may_wait=*/false).value().native->trace);
  EXPECT_EQ(queue.Pop(/*may_wait=*/false).value().type, RecordType::kPythonFunction);

  ASSERT_TRUE(queue.Push(RecordType::kThreadSample, sample));
  EXPECT_FALSE(queue.Pop(/*may_wait=*/false));
  disk->Notify();
  std::optional<UnwindQueue::Item> item;
  while (!(item = queue.Pop(/*may_wait=*/false))) absl::SleepFor(absl::Milliseconds(1));
  EXPECT_EQ(item->native->trace.value().frames.size(), 1U);
}

TEST(PassedFiles, GoOnlyToTheirUserAndOnlyOnce) {
  PassedFiles files;
  const absl::Time now = absl::UnixEpoch();
  for (const uint64_t ticket : {7, 8}) files.Put(1, ticket, FileWith("x"), now);
  EXPECT_FALSE(files.Take(2, 7, absl::ZeroDuration()).valid());
  EXPECT_TRUE(files.Take(1, 7, absl::ZeroDuration()).valid());
  EXPECT_FALSE(files.Take(1, 7, absl::ZeroDuration()).valid());
  files.Expire(now + absl::Minutes(1));
  EXPECT_FALSE(files.Take(1, 8, absl::ZeroDuration()).valid());
}

// Stacks are texts here, the outermost frame first. In Python, a capital letter is an entry frame.
// In native code, L is the interpreter's loop, i is the interpreter, c is the C library, p is
// plumbing, and a digit is work.
class Splicing : public testing::Test {
 protected:
  static std::vector<abi::PythonFrame> PythonOf(std::string text) {
    std::vector<abi::PythonFrame> frames;
    std::ranges::reverse(text);
    for (const char c : text) frames.push_back({static_cast<uint16_t>(c), std::isupper(c) != 0});
    return frames;
  }
  static std::shared_ptr<const SampledFunction> Named(char name) {
    return std::make_shared<SampledFunction>(SampledFunction{.name = {name}});
  }
  // A text that begins with a dot is cut short.
  static UnwoundStack Native(std::string text, const std::string& python, uint32_t flags = 0) {
    const std::map<char, CodeRole> roles = {{'L', CodeRole::kInterpreterLoop},
                                            {'i', CodeRole::kInterpreter},
                                            {'c', CodeRole::kRuntime},
                                            {'p', CodeRole::kPlumbing}};
    NativeTrace trace{.is_whole = !text.starts_with('.')};
    std::ranges::reverse(text);
    for (const char c : text.substr(0, text.find('.'))) {
      trace.frames.push_back(
          {Named(c), Named('@'), roles.contains(c) ? roles.at(c) : CodeRole::kWork, true});
    }
    return {{.python = abi::PythonKeys::Of(PythonOf(python)), .flags = flags}, trace};
  }
  std::string Splice(const std::string& python, const std::optional<UnwoundStack>& native = {},
                     abi::Activity activity = abi::Activity::kRunning) {
    const std::vector<abi::PythonFrame> frames = PythonOf(python);
    std::vector<ResolvedFrame> resolved;
    resolved.reserve(frames.size());
    for (const auto& frame : frames) resolved.push_back({Named(static_cast<char>(frame.function))});
    std::string text;
    for (const ResolvedFrame& frame :
         splicer_.Splice({.activity = activity}, frames, resolved, native)) {
      text += frame.function->name;
    }
    return text;
  }
  std::string Both(const std::string& python, const std::string& native) {
    return Splice(python, Native(native, python));
  }

  Splicer splicer_;
};

TEST_F(Splicing, LeavesOutTheInterpreterAndWhatItCalls) {
  EXPECT_EQ(Both("Ab", "ciLiic"), "Ab");
  EXPECT_EQ(Both("Ab", "ciLip1p2c"), "Ab12c");
  EXPECT_EQ(Both("Ab", "ciLi1ic"), "Ab1");
  EXPECT_EQ(Both("Ab", "ciLip"), "Ab@");
  EXPECT_EQ(Both("Ab", ".12"), "Ab12");
  EXPECT_EQ(Both("", "cc12c"), "12c");
  EXPECT_EQ(Both("", ".12"), "(more frames)12");
}

TEST_F(Splicing, KeepsACallbackInSamplesThatLackIt) {
  EXPECT_EQ(Both("AbDe", "c1iLi2iL3"), "1Ab2De3");
  EXPECT_EQ(Splice("AbDf"), "1Ab2Df");
  EXPECT_EQ(Both("AbDg", ".iL4"), "1Ab2Dg4");
  EXPECT_EQ(Splice("AbF"), "1AbF");
  // A greenlet's native stack has more loops than its Python stack has entries.
  EXPECT_EQ(Both("G", "ciL5iL6"), "G6");
}

TEST_F(Splicing, ALateStackGoesOnlyToItsOwnInstruction) {
  const auto late = [](const char* native) {
    return Native(native, "Ab", abi::NativeStack::kIsLate);
  };
  EXPECT_EQ(Splice("Ad", late("L1")), "Ad");
  EXPECT_EQ(Splice("Ab"), "Ab");
  EXPECT_EQ(Splice("Ad", late("L12")), "Ad");
  EXPECT_EQ(Splice("Ab"), "Ab12");
  EXPECT_EQ(Splice("Ab", {}, abi::Activity::kBlocked), "Ab");
  EXPECT_EQ(Splice("Ab", late("L3")), "Ab3");
}

TEST_F(Splicing, AWokenThreadDoesNotShowItsNextLineUnderTheOneThatBlocked) {
  const auto late = [&](const char* native) {
    return Splice("Ab", Native(native, "Ab", abi::NativeStack::kIsLate));
  };
  late("L1");
  EXPECT_EQ(Splice("Ab", Native("Lic", "Ab"), abi::Activity::kBlocked), "Ab");
  EXPECT_EQ(Splice("Ab"), "Ab");
  for (int i = 0; i < 10; ++i) EXPECT_EQ(late("L1"), "Ab");

  EXPECT_EQ(Splice("Ab", Native("L2c", "Ab"), abi::Activity::kBlocked), "Ab2c");
  EXPECT_EQ(late("L23"), "Ab23");
  EXPECT_EQ(late("L1"), "Ab23");
  EXPECT_EQ(Both("Ab", "L4"), "Ab4");
}

TEST_F(Splicing, AnInstructionThatBlockedOnceGetsItsLateStacksBack) {
  Splice("Ab", Native("Lic", "Ab"), abi::Activity::kBlocked);
  for (int i = 0; i < 40; ++i) Splice("Ab", Native("L1", "Ab", abi::NativeStack::kIsLate));
  EXPECT_EQ(Splice("Ab"), "Ab1");
}

TEST_F(Splicing, ARareFunctionCountsAsItsCallerOnceManyHaveBeenShown) {
  for (int name = 128; name < 256; ++name) Both("A", {'L', '1', static_cast<char>(name)});
  for (int sighting = 1; sighting < 4; ++sighting) EXPECT_EQ(Both("A", "L12"), "A1");
  EXPECT_EQ(Both("A", "L12"), "A12");
}

TEST_F(Splicing, NeverChangesThePythonPathWithoutACallback) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::string python;
    std::string native = "c";
    for (size_t entries = 1 + random() % 5; entries > 0; --entries) {
      python += static_cast<char>('A' + random() % 3) + std::string(random() % 3, 'x');
      native += std::string(random() % 3, 'i') + "L";
    }
    native += "i12";
    if (random() % 2 == 0) native = "." + native.substr(random() % (native.size() - 2));
    ASSERT_EQ(Both(python, native), python + "12") << native;
  }
}

}  // namespace
}  // namespace planetrace
