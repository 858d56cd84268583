#include "proto/analysis/kernel_kinds.h"

#include <gmock/gmock.h>

namespace planetrace::analysis {
namespace {

TEST(KernelKinds, KnowsCollectivesUnderOtherNames) {
  for (const char* name : {
           "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
           "_Z23ncclDevKernel_Generic_1P11ncclDevComm.kd",
           "void rccl_main_kernel<1, false>(ncclDevComm*)",
           "mscclKernel_Sum_hip_bfloat16_Simple_false(ncclDevComm*, mscclAlgo*, mscclWork*)",
           "void mscclpp::executionKernel<__half>(int)",
           "void deep_ep::intranode::notify_dispatch<8>(int const*)",
           "_ZN7deep_ep12internode_ll7combineILi7168EEEvPv",
           "void hybrid_ep::device_sync_kernel<4>(unsigned int*)",
           "void sglang::cross_device_reduce_1stage<__half, 8>(sglang::RankData*)",
           "_ZN5aiter26cross_device_reduce_2stageIDF16bLi8EEEvPNS_8RankDataE",
           "void tensorrt_llm::twoShotAllReduceKernel<__half, 8>(tensorrt_llm::AllReduceParams)",
           "void flashinfer::trtllm_mnnvl_allreduce::oneshotAllreduceFusionKernel<8>(int)",
           "moereduce_allreduce_fusion_kernel_oneshot_lamport",
           "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)",
           "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)",
           "c10d::symmetric_memory::barrier_kernel(unsigned int**, int)",
           "void userbuffers_fp16_sum_inplace_gpu_rw_ag<8>(int)",
           "kuserbuffers_pushsend",
           "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
           "nvshmemi_proxy_rma_entrypoint",
           "EpCombineIntraNodeKernel_bf16",
           "oneccl_allreduce_pcie",
           "hcom_broadcast__428_0_1",
           "void stream_executor::gpu::RaggedAllToAllKernelImpl<8l>(void const*)",
           "all-gather-start.3",
       }) {
    EXPECT_EQ(KindOfDeviceEvent(name), DeviceWorkKind::kCommunication) << name;
  }
}

TEST(KernelKinds, TakesNoComputeForCommunication) {
  for (const char* name : {
           "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(int)",
           "void at::native::vectorized_gather_kernel<16, long>(char*)",
           "void cub::DeviceReduceKernel<AllReduceOp>(ncclRedOp_t)",
           "triton_poi_fused_all_reduce_0",
           "triton_red_fused_all_gather_into_tensor_mean_3",
           "void flash::flash_fwd_splitkv_combine_kernel<int>(Params)",
           "moe_combine_grouped_gemm",
           "gemm_reduce_scatter_kernel",
           "void vllm::moe::moe_sum_kernel<float, 8>(float*)",
           "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
           "small_reduce_kernel",
           "blockAllReduceSum",
           "input_reduce_scatter_fusion_2",
           "broadcast_kernel",
           "_Z",
           "_ZN99short",
           "",
       }) {
    EXPECT_EQ(KindOfDeviceEvent(name), DeviceWorkKind::kCompute) << name;
  }
}

}  // namespace
}  // namespace planetrace::analysis
