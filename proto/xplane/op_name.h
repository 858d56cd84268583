// How frameworks name their operators.
#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace planetrace {

enum class OpKind { kUnknown, kCopy, kDataset, kTensorFlow, kJax, kPyTorch, kLiteRt };

// Its views point into the text that was parsed.
struct OpName {
  OpKind kind = OpKind::kUnknown;
  absl::string_view name;
  absl::string_view type;  // Empty for an unknown kind.

  std::string DisplayName() const;
  // "name:type", the only form that XProf's op stats recognise.
  std::string ForXProf() const;
};

OpName ParseOpName(absl::string_view full_name);

// "fusion" for "fusion.12" and "fusion_12". Compilers number the instructions of one type.
absl::string_view WithoutNumber(absl::string_view name);

// "gemm" for "void blas::gemm<float, 4>(float*)".
absl::string_view FunctionOfKernel(absl::string_view demangled_name);

// "a/Conv2D" for "gradients/a/Conv2D_grad/...", and empty for an op that is no gradient.
absl::string_view ForwardOpOfGradient(absl::string_view name);

}  // namespace planetrace
