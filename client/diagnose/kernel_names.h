// Shortens the names of kernels, which as C++ templates can run to thousands of characters.
//
// What tells two of them apart is seldom at either end, so cutting out the middle makes them alike.
// This drops namespaces and parameter lists first. If a name is still too long, it keeps the
// function's own name, the words in which it differs from the others, and then its rarest words:
//
//   void at::native::elementwise_kernel<128, 4, at::native::gpu_kernel_impl_nocast<at::native::
//       BinaryFunctor<c10::BFloat16, ..., at::native::binary_internal::MulFunctor<float> > >(...
//   elementwise_kernel<128, 4, ...BinaryFunctor<BFloat16, ...MulFunctor<float>>>>
#pragma once

#include <span>
#include <string>
#include <vector>

namespace planetrace::report {

inline constexpr size_t kShortKernelNameBytes = 80;

// For names that are shown together. Those that fit stay as they are, and different names stay
// different. `max_bytes` must be 32 or more.
std::vector<std::string> ShortKernelNames(std::span<const std::string> names,
                                          size_t max_bytes = kShortKernelNameBytes);

// For a name that is shown alone.
std::string ShortKernelName(const std::string& name, size_t max_bytes = kShortKernelNameBytes);

}  // namespace planetrace::report
