#include "proto/analysis/kernel_kinds.h"

#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"

namespace planetrace::analysis {
namespace {

// These are matched against WordsOf(name).
const LazyRE2 kComputeKernel = {
    "gemm|gemv|matmul"
    // Compilers name a fusion after every operation near it: triton_poi_fused_all_reduce_0 copies.
    "|^triton_[a-z]+_fused|^(loop|input|wrapped)_|^at::native::"
    // These reduce among the threads of one GPU.
    "|(warp|block)_?all_?reduce"
    // DeepEP only counts tokens here.
    "|get_dispatch_layout"};

const LazyRE2 kCommunicationKernel = {
    // Libraries that do nothing else.
    "(^|::)_*(nccl|rccl|msccl|one_?ccl|hccl|hcom_|cncl|nvshmem|rocshmem|k?userbuffers)"
    "|^(deep_ep|hybrid_ep|pplx|mori|quickreduce|ccl)::"
    // Kernels named after their collective, as in TensorRT-LLM, FlashInfer, XLA and PyTorch's
    // symmetric memory.
    "|(^|[^a-z])(all_?(reduce|gather|to_?all|2_?all)|reduce_?scatter|multimem_"
    "|collective_(permute|broadcast)"
    // The all-reduce of vLLM, SGLang and AITER.
    "|cross_device_reduce"
    // Expert dispatch and combine in TensorRT-LLM and MoRI.
    "|moe_a2_?a|ep_(dispatch|combine)_(intra|inter)_node"
    // Barriers across GPUs in NVSHMEM, XLA and symmetric memory.
    "|(barrier|sync)(_all)?_on_stream_kernel|multi_gpu_barrier)"
    "|symmetric_memory::(barrier|put_signal|wait_signal)"};

// "a::b" for "_ZN1a1bIfEEvPf". Each part of a mangled name follows its length.
std::string QualifiedNameOfMangled(absl::string_view name) {
  std::string qualified;
  absl::ConsumePrefix(&name, "N");
  while (true) {
    absl::ConsumePrefix(&name, "L");  // It marks a static function.
    const size_t digits = std::min(name.find_first_not_of("0123456789"), name.size());
    size_t length = 0;
    if (!absl::SimpleAtoi(name.substr(0, digits), &length) || length > name.size() - digits) break;
    absl::StrAppend(&qualified, qualified.empty() ? "" : "::", name.substr(digits, length));
    name.remove_prefix(digits + length);
  }
  return qualified;
}

// "ns::one_shot_all_reduce" for "void ns::oneShotAllReduce<half>(Params)".
std::string WordsOf(absl::string_view name) {
  absl::ConsumePrefix(&name, "void ");
  const std::string qualified =
      absl::ConsumePrefix(&name, "_Z")
          ? QualifiedNameOfMangled(name)
          : absl::StrReplaceAll(name, {{"(anonymous namespace)::", ""}, {"<unnamed>::", ""}});
  std::string words;
  char previous = '\0';
  for (const char letter : qualified) {
    if (letter == '<' || letter == '(') break;
    if (absl::ascii_isupper(letter) && absl::ascii_islower(previous)) words += '_';
    words += letter == '-' ? '_' : absl::ascii_tolower(letter);
    previous = letter;
  }
  return words;
}

}  // namespace

DeviceWorkKind KindOfDeviceEvent(absl::string_view name) {
  if (absl::StartsWithIgnoreCase(name, "Memcpy") || absl::StartsWithIgnoreCase(name, "Memset")) {
    return DeviceWorkKind::kCopy;
  }
  const std::string words = WordsOf(name);
  const bool communicates =
      RE2::PartialMatch(words, *kCommunicationKernel) && !RE2::PartialMatch(words, *kComputeKernel);
  return communicates ? DeviceWorkKind::kCommunication : DeviceWorkKind::kCompute;
}

}  // namespace planetrace::analysis
