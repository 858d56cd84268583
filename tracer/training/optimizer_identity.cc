#include "tracer/training/optimizer_identity.h"

#include "tracer/python/frames.h"
#include "tracer/python/function_wrapper.h"

namespace planetrace::agent {
namespace {

// The code that all optimizers' wrappers share, once it has been found. It holds a reference.
const void* optimizer_wrapper_code;

bool IsOptimizerWrapper(const FrameReader& reader, const void* code) {
  if (optimizer_wrapper_code != nullptr) return code == optimizer_wrapper_code;
  FunctionName name;
  reader.NameOf(code, name);
  if (strstr(name, "torch/optim/optimizer.py:") == nullptr ||
      !std::string_view(name).ends_with("wrapper")) {
    return false;
  }
  python.incref(static_cast<PyObject*>(const_cast<void*>(code)));
  optimizer_wrapper_code = code;
  return true;
}

// PyTorch opens the range in `wrapper(*args, **kwargs)`, a few frames up, where args[0] is the
// optimizer. Returns null if there is no such frame.
const void* FindOptimizerObject() {
  constexpr int kFramesSearched = 8;
  const FrameReader reader(FrameReader::Gil::kHeld);
  PyObject* args = nullptr;
  reader.ForEachFrame(python.current_thread(), kFramesSearched, [&](auto* frame, auto* code) {
    if (!IsOptimizerWrapper(reader, code)) return true;
    args = static_cast<PyObject*>(const_cast<void*>(reader.FirstLocalOf(frame)));
    return false;
  });
  return args != nullptr ? ArgumentAt(args, 0) : nullptr;
}

}  // namespace

CalleeId IdentifyOptimizer(std::string_view range_name) {
  if (const void* object = FindOptimizerObject()) return reinterpret_cast<uintptr_t>(object);
  CalleeId id = 0;
  for (const char letter : range_name) id = id * 31 + static_cast<unsigned char>(letter);
  return id << 1 | 1;  // No object's address is odd.
}

}  // namespace planetrace::agent
