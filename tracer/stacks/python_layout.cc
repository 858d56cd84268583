#include "tracer/stacks/python_layout.h"

#include <algorithm>
#include <cstdio>

namespace planetrace::stacks {
namespace {

// Each number is an offsetof in that version's headers, on a 64-bit machine. CPython holds these
// still through a version's patch releases, and CheckPythonLayout notices a build that did not.
// clang-format off
constexpr PythonLayout kFixedLayouts[] = {
    {.minor = 10,
     .runtime = {.is_initialized = 12, .interpreters = 32, .gil = 352},
     .interpreter = {.next = 0, .threads = 8, .runtime = 16, .modules = 856, .gil = 0},
     .thread = {.c_frame = 0, .top_frame = 24, .pthread = 176, .native_id = 0, .serial = 256,
                .data_stack = 0},
     .frame = {.caller = 24, .code = 32, .instruction = 96, .stack_top = 0, .is_entry = 0,
               .owner = 108, .locals = 352},
     .code = {.file = 104, .name = 112, .line_table = 120, .first_line = 40, .stack_size = 0,
              .local_count = 0, .version = 0, .instructions = 0},
     .objects = {.ascii_text = 48, .wide_text = 72, .shared_keys = 872}},
    {.minor = 11,
     .runtime = {.is_initialized = 16, .interpreters = 40, .gil = 360},
     .interpreter = {.next = 0, .threads = 16, .runtime = 40, .modules = 888, .gil = 0},
     .thread = {.c_frame = 56, .top_frame = 8, .pthread = 152, .native_id = 160, .serial = 240,
                .data_stack = 296},
     .frame = {.caller = 48, .code = 32, .instruction = 56, .stack_top = 64, .is_entry = 68,
               .owner = 69, .locals = 72},
     .code = {.file = 112, .name = 128, .line_table = 136, .first_line = 72, .stack_size = 68,
              .local_count = 76, .version = 0, .instructions = 184},
     .objects = {.ascii_text = 48, .wide_text = 72, .shared_keys = 872}},
    {.minor = 12,
     .runtime = {.is_initialized = 16, .interpreters = 40, .gil = 0},
     .interpreter = {.next = 0, .threads = 72, .runtime = 96, .modules = 944, .gil = 384},
     .thread = {.c_frame = 56, .top_frame = 0, .pthread = 136, .native_id = 144, .serial = 224,
                .data_stack = 232},
     .frame = {.caller = 8, .code = 0, .instruction = 56, .stack_top = 64, .is_entry = 0,
               .owner = 70, .locals = 72},
     .code = {.file = 112, .name = 128, .line_table = 136, .first_line = 68, .stack_size = 64,
              .local_count = 72, .version = 92, .instructions = 192},
     .objects = {.ascii_text = 40, .wide_text = 56, .shared_keys = 880}},
};

// From 3.13, _PyRuntime begins with a _Py_DebugOffsets (internal/pycore_debug_offsets.h), an array
// of words in which the interpreter publishes its own layout. These are indices into that array. To
// support a new version, add its row and mend kSupportedPythons.
struct DebugOffsetsIndex {
  int minor;
  int modules;    // interpreter_state.imports_modules
  int gil;        // interpreter_state.ceval_gil
  int top_frame;  // thread_state.current_frame
  int pthread;    // thread_state.thread_id
  int frame;      // interpreter_frame
  int code;       // code_object
  int object;     // pyobject
};
constexpr DebugOffsetsIndex kDebugOffsetsIndices[] = {
    {.minor = 13, .modules = 11, .gil = 14, .top_frame = 23, .pthread = 24, .frame = 28, .code = 34,
     .object = 44},
    {.minor = 14, .modules = 12, .gil = 15, .top_frame = 26, .pthread = 27, .frame = 31, .code = 39,
     .object = 50},
    {.minor = 15, .modules = 12, .gil = 15, .top_frame = 26, .pthread = 30, .frame = 39, .code = 47,
     .object = 58},
};
// clang-format on

struct DebugOffsets {
  bool has_cookie() const { return memcmp(words, "xdebugpy", sizeof words[0]) == 0; }
  bool is_free_threaded() const { return has_cookie() && words[2] != 0; }

  uint64_t words[64];
};

// False if they are not what this version publishes. A few fields are not published, and are found
// from a neighbour that is.
bool ReadDebugOffsets(const DebugOffsets& published, const DebugOffsetsIndex& index,
                      PythonLayout& layout) {
  constexpr int kMostRuntimeBytes = 1 << 20;
  constexpr int kWord = sizeof(uintptr_t);
  bool fits = true;
  const auto offset = [&](int word, int structure_bytes, int further = 0) {
    const uint64_t value = published.words[word] + further;
    fits = fits && value <= static_cast<uint64_t>(structure_bytes - kWord);
    return static_cast<int>(value);
  };
  const auto in_runtime = [&](int word) { return offset(word, kMostRuntimeBytes); };
  const auto in_thread = [&](int word, int further = 0) {
    return offset(word, PythonLayout::kMostStateBytes - 2 * kWord, further);
  };
  const auto in_frame = [&](int field, int further = 0) {
    return offset(index.frame + field, PythonLayout::kMostFrameBytes, further);
  };
  const auto in_code = [&](int field, int further = 0) {
    return offset(index.code + field, PythonLayout::kMostCodeBytes, further);
  };
  constexpr int kSharedKeysAfterType = 464;
  layout = {.minor = index.minor,
            .runtime = {.is_initialized = 0, .interpreters = in_runtime(5), .gil = 0},
            .interpreter = {.next = in_runtime(8),
                            .threads = in_runtime(9),
                            .runtime = 0,
                            .modules = in_runtime(index.modules),
                            .gil = in_runtime(index.gil)},
            .thread = {.c_frame = 0,
                       .top_frame = in_thread(index.top_frame),
                       .pthread = in_thread(index.pthread),
                       .native_id = in_thread(index.pthread + 1),
                       .serial = in_thread(index.pthread + 2, -kWord),
                       .data_stack = in_thread(index.pthread + 2)},
            .frame = {.caller = in_frame(1),
                      .code = in_frame(2),
                      .instruction = in_frame(3),
                      .stack_top = index.minor == 13 ? in_frame(3, kWord) : 0,
                      .is_entry = 0,
                      .owner = in_frame(5),
                      .locals = in_frame(4)},
            .code = {.file = in_code(1),
                     .name = in_code(3),
                     .line_table = in_code(4),
                     .first_line = in_code(5),
                     .stack_size = in_code(5, -4),
                     .local_count = in_code(5, 4),
                     .version = in_code(5, 24),
                     .instructions = in_code(9)},
            .objects = {.ascii_text = 40,
                        .wide_text = 56,
                        .shared_keys = in_runtime(index.object + 2) + kSharedKeysAfterType}};
  // The size of a PyObject and the place of its type are known, so they show that no word has been
  // added before them.
  return fits && published.has_cookie() && published.words[index.object] == 2 * uint64_t{kWord} &&
         published.words[index.object + 1] == kObjectTypeAt;
}

// PY_VERSION_HEX.
struct PythonVersion {
  int major() const { return static_cast<int>(hex >> 24 & 0xff); }
  int minor() const { return static_cast<int>(hex >> 16 & 0xff); }
  int micro() const { return static_cast<int>(hex >> 8 & 0xff); }
  int level() const { return static_cast<int>(hex >> 4 & 0xf); }
  // Structures still move between alphas and betas.
  bool is_alpha_or_beta() const { return level() == 0xa || level() == 0xb; }

  uint64_t hex;
};

}  // namespace

PythonSupport DescribePython(ProcessMemory memory, const SymbolSource& symbols,
                             PythonRuntime& runtime) {
  runtime.build = "";
  runtime.types.code = symbols.AddressOf("PyCode_Type");
  if (runtime.types.code == 0) return PythonSupport::kAbsent;
  runtime.state = symbols.AddressOf("_PyRuntime");
  runtime.types.string = symbols.AddressOf("PyUnicode_Type");
  runtime.types.bytes = symbols.AddressOf("PyBytes_Type");
  runtime.types.dict = symbols.AddressOf("PyDict_Type");

  // Py_Version is new in 3.11, and EncodingWarning in 3.10.
  PythonVersion version{0x030a00f0};
  if (const uintptr_t address = symbols.AddressOf("Py_Version"); address != 0) {
    version.hex = memory.Get<uint64_t>(address);
    snprintf(runtime.version, sizeof runtime.version,
             version.is_alpha_or_beta() ? "%d.%d.%d%x%d" : "%d.%d.%d", version.major(),
             version.minor(), version.micro(), version.level(),
             static_cast<int>(version.hex & 0xf));
  } else {
    const bool is_310 = runtime.state != 0 && symbols.AddressOf("PyExc_EncodingWarning") != 0;
    snprintf(runtime.version, sizeof runtime.version, is_310 ? "3.10" : "3.9 or older");
    if (!is_310) return PythonSupport::kUnsupported;
  }
  const auto describe = [&](const char* build, PythonSupport support) {
    runtime.build = build;
    return support;
  };
  if (runtime.state == 0 || version.major() != 3 || version.is_alpha_or_beta()) {
    return describe("", PythonSupport::kUnsupported);
  }
  const auto published = memory.Get<DebugOffsets>(runtime.state);
  if (published.is_free_threaded()) {
    return describe(" (free-threaded)", PythonSupport::kUnsupported);
  }
  // In a build with Py_TRACE_REFS before 3.13, every object has a longer header.
  if (memory.Get(runtime.types.code + kObjectTypeAt) != symbols.AddressOf("PyType_Type")) {
    return describe(" (trace-refs)", PythonSupport::kUnsupported);
  }

  const auto* fixed = std::ranges::find(kFixedLayouts, version.minor(), &PythonLayout::minor);
  const auto* index =
      std::ranges::find(kDebugOffsetsIndices, version.minor(), &DebugOffsetsIndex::minor);
  if (fixed != std::end(kFixedLayouts)) {
    runtime.layout = *fixed;
  } else if (index == std::end(kDebugOffsetsIndices)) {
    return describe("", PythonSupport::kUnsupported);
  } else if (!ReadDebugOffsets(published, *index, runtime.layout)) {
    return describe(" (an unusual build)", PythonSupport::kUnsupported);
  }
  return describe("", PythonSupport::kSupported);
}

LayoutCheck CheckPythonLayout(ProcessMemory memory, const PythonRuntime& runtime) {
  const PythonLayout& layout = runtime.layout;
  if (layout.runtime.is_initialized == 0) return LayoutCheck::kRight;
  const auto is_initialized = [&] {
    return memory.Get<int>(runtime.state + layout.runtime.is_initialized) != 0;
  };
  if (!is_initialized()) return LayoutCheck::kNotNow;

  const uintptr_t main = MainInterpreterOf(memory, runtime);
  bool is_gil_right = false;
  if (layout.runtime.gil != 0) {
    // gilstate comes right after the GIL, and its third word is autoInterpreterState.
    const uintptr_t gil_end = runtime.state + layout.runtime.gil + sizeof(GilState);
    is_gil_right = memory.Get(gil_end + 2 * sizeof main) == main;
  } else {
    // The main interpreter's GIL is one of its own fields.
    constexpr uintptr_t kMostInterpreterBytes = 1 << 20;
    is_gil_right = memory.Get(main + layout.interpreter.gil) - main < kMostInterpreterBytes;
  }
  if (is_gil_right && memory.Get(main + layout.interpreter.runtime) == runtime.state) {
    return LayoutCheck::kRight;
  }
  return is_initialized() ? LayoutCheck::kWrong : LayoutCheck::kNotNow;
}

}  // namespace planetrace::stacks
