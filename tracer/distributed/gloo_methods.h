// The methods of c10d::ProcessGroupGloo that issue work, in every supported release.
#pragma once

#include <string_view>

#include "tracer/distributed/payload.h"

namespace planetrace::agent {

struct GlooMethod {
  enum class Kind : uint8_t {
    kCollective,
    kSend,        // (tensors, peer, tag)
    kReceive,     // (tensors, peer, tag)
    kReceiveAny,  // (tensors, tag)
  };

  std::string_view symbol;  // As far as the last parameter that is read.
  const char* name;
  // The tensors that give its size. A method that only calls another of these needs none.
  TensorArgument form = TensorArgument::kNone;
  uint8_t argument = 0;
  Kind kind = Kind::kCollective;
};

#define PLANETRACE_GLOO(rest) "_ZN4c10d16ProcessGroupGloo" rest
// Lists of parameters, mangled as they are when they come first.
#define PLANETRACE_TENSOR_PAIR "ERN2at6TensorES3_"
#define PLANETRACE_LIST "ERSt6vectorIN2at6TensorESaIS3_EE"
#define PLANETRACE_LISTS "ERSt6vectorIS1_IN2at6TensorESaIS3_EESaIS5_EE"

// clang-format off
inline constexpr GlooMethod kGlooMethods[] = {
    {PLANETRACE_GLOO("9allreduce" PLANETRACE_LIST), "all_reduce", TensorArgument::kList},
    {PLANETRACE_GLOO("19allreduce_coalesced" PLANETRACE_LIST), "all_reduce", TensorArgument::kList},
    {PLANETRACE_GLOO("9broadcast" PLANETRACE_LIST), "broadcast", TensorArgument::kList},
    {PLANETRACE_GLOO("6reduce" PLANETRACE_LIST), "reduce", TensorArgument::kList},
    {PLANETRACE_GLOO("7barrierE"), "barrier"},

    {PLANETRACE_GLOO("9allgather" PLANETRACE_LISTS), "all_gather", TensorArgument::kListOfLists},
    {PLANETRACE_GLOO("19allgather_coalesced" PLANETRACE_LISTS), "all_gather", TensorArgument::kListOfLists},

    // gloo runs these as one all-reduce for each tensor.
    {PLANETRACE_GLOO("14reduce_scatterE"), "reduce_scatter"},
    {PLANETRACE_GLOO("20_reduce_scatter_baseE"), "reduce_scatter"},
    {PLANETRACE_GLOO("21reduce_scatter_singleE"), "reduce_scatter"},
    {PLANETRACE_GLOO("31reduce_scatter_tensor_coalescedE"), "reduce_scatter"},
    {PLANETRACE_GLOO("31reduce_scatter_single_coalescedE"), "reduce_scatter"},

    // Only the root has the whole buffer, so the size is that of one member's share.
    {PLANETRACE_GLOO("6gather" PLANETRACE_LISTS "RS5_"), "gather", TensorArgument::kList, 1},
    {PLANETRACE_GLOO("7scatter" PLANETRACE_LIST), "scatter", TensorArgument::kList},

    // The size is what this member sends.
    {PLANETRACE_GLOO("8alltoall" PLANETRACE_LIST "S6_"), "all_to_all", TensorArgument::kList, 1},
    {PLANETRACE_GLOO("13alltoall_base" PLANETRACE_TENSOR_PAIR), "all_to_all", TensorArgument::kTensor, 1},
    {PLANETRACE_GLOO("17all_to_all_single" PLANETRACE_TENSOR_PAIR), "all_to_all", TensorArgument::kTensor, 1},

    {PLANETRACE_GLOO("4send" PLANETRACE_LIST "ii"), "send", TensorArgument::kList, 0, GlooMethod::Kind::kSend},
    {PLANETRACE_GLOO("4recv" PLANETRACE_LIST "ii"), "recv", TensorArgument::kList, 0, GlooMethod::Kind::kReceive},
    {PLANETRACE_GLOO("13recvAnysource" PLANETRACE_LIST "i"), "recv", TensorArgument::kList, 0, GlooMethod::Kind::kReceiveAny},
};
// clang-format on

#undef PLANETRACE_LISTS
#undef PLANETRACE_LIST
#undef PLANETRACE_TENSOR_PAIR
#undef PLANETRACE_GLOO

}  // namespace planetrace::agent
