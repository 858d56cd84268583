// Tells which kernels compute in 16 bits or fewer, for XProf's overview page.
//
// XProf takes a kernel for one if its `shape` stat has the word "half", or, where it has no shape,
// if its name has "half" or "fp16". That misses bfloat16, fp8, PyTorch's "c10::Half" and most of
// cuBLAS, so the export gives such a kernel a `shape` that has the word.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "client/export/xevent_encoder.h"
#include "client/export/xspace_writer.h"

namespace planetrace {

// Whether a kernel's name, or the shapes of its operator's inputs, show such a type.
bool ShowsHalfPrecision(absl::string_view text);

// For the kernels of one plane.
class PrecisionMarks {
 public:
  // Adds that stat to the kernel if it needs one. `shape` is its own, or null.
  void Mark(const std::string& name, int64_t type_id, const std::string* shape,
            XSpaceWriter::Plane& plane, XEventEncoder& encoder);

 private:
  int64_t MarkOf(const std::string& name, absl::string_view shape, XSpaceWriter::Plane& plane);

  // The stat id of the text to add, or 0 for none. By the kernel's type and a hash of its shape.
  absl::flat_hash_map<std::pair<int64_t, size_t>, int64_t> marks_;
  int64_t key_id_ = 0;
};

}  // namespace planetrace
