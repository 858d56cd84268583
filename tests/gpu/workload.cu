// A CUDA program that does exactly what each line of stdin says, and answers "ok". Its commands are
// a subset of fake_cuda_job's, so the same cases run against the stand-in.

#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCudaRt.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <sstream>
#include <string>

#include "workload_nccl.h"

__global__ void Tick(int* counter) {
  if (threadIdx.x == 0) ++*counter;
}
__global__ void Node(int* counter) {
  if (threadIdx.x == 0) --*counter;
}
__global__ void Spin(unsigned long long nanoseconds) {
  const auto now = [] {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  for (const unsigned long long start = now(); now() - start < nanoseconds;) {
  }
}

namespace {

constexpr size_t kBufferBytes = 1 << 20;

void Check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::cout << "error " << cudaGetErrorString(result) << std::endl;
  std::exit(1);
}

// What follows " KEY=" in the line, or nothing.
std::string Option(const std::string& line, const std::string& key) {
  const size_t at = line.find(" " + key + "=");
  if (at == std::string::npos) return "";
  const size_t start = at + key.size() + 2;
  return line.substr(start, line.find(' ', start) - start);
}

class Workload {
 public:
  // Returns the answer.
  std::string Run(const std::string& line) {
    std::istringstream words(line);
    std::string command, name;
    size_t bytes = 0;
    size_t count = 0;
    words >> command;
    if (command == "init") {
      Init();
    } else if (command == "kernel" && !Option(line, "ns").empty()) {
      Spin<<<1, 1, 0, stream_>>>(std::stoull(Option(line, "ns")));
      Check(cudaGetLastError());
    } else if (command == "kernel" || command == "flood") {
      words >> name >> count;
      const auto kernel = name == "_Z4NodePi" ? Node : Tick;
      while (count-- > 0) kernel<<<1, 128, 0, stream_>>>(static_cast<int*>(device_));
      Check(cudaGetLastError());
    } else if (command == "copy") {
      words >> name >> bytes >> count;
      while (count-- > 0) Copy(name, bytes);
    } else if (command == "memset") {
      words >> bytes >> count;
      while (count-- > 0) Check(cudaMemsetAsync(device_, 0, bytes, stream_));
    } else if (command == "malloc") {
      words >> name >> bytes;
      Check(cudaMalloc(&allocations_[name], bytes));
    } else if (command == "free") {
      words >> name;
      Check(cudaFree(allocations_[name]));
    } else if (command == "sync") {
      Check(cudaDeviceSynchronize());
    } else if (command == "graph-begin") {
      Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    } else if (command == "graph-end") {
      cudaGraph_t graph = nullptr;
      Check(cudaStreamEndCapture(stream_, &graph));
      Check(cudaGraphInstantiateWithFlags(&graph_, graph, 0));
    } else if (command == "graph-launch") {
      words >> name >> count;
      while (count-- > 0) Check(cudaGraphLaunch(graph_, stream_));
    } else if (command == "push") {
      words >> name;
      nvtxRangePushA(name.c_str());
    } else if (command == "pop") {
      nvtxRangePop();
    } else if (command == "name-stream") {
      words >> name;
      nvtxNameCudaStreamA(stream_, name.c_str());
    } else if (command == "stream-id") {
      unsigned long long id = 0;
      Check(cudaStreamGetId(stream_, &id));
      return "ok " + std::to_string(id);
    } else if (command == "fill-memory") {
      words >> bytes;
      FillMemory(bytes);
    } else if (command == "comm") {
      return nccl_.Join(Option(line, "file"), std::stoi(Option(line, "rank")),
                        std::stoi(Option(line, "ranks")));
    } else if (command == "comm-destroy") {
      return nccl_.Leave();
    } else if (words >> bytes >> count) {
      return nccl_.Run(command, device_, other_, bytes, count, stream_);
    } else {
      return "error unknown command";
    }
    return "ok";
  }

 private:
  void Init() {
    Check(cudaStreamCreate(&stream_));
    Check(cudaMallocHost(&host_, kBufferBytes));
    Check(cudaMalloc(&device_, kBufferBytes));
    Check(cudaMalloc(&other_, kBufferBytes));
    // Loading a kernel on its first use would wait for one that spins.
    cudaFuncAttributes unused;
    Check(cudaFuncGetAttributes(&unused, Tick));
    Check(cudaFuncGetAttributes(&unused, Node));
    Check(cudaFuncGetAttributes(&unused, Spin));
  }

  // Takes the GPU's memory, in ever smaller pieces, until about `spare_bytes` are left.
  void FillMemory(size_t spare_bytes) {
    for (size_t piece = size_t{1} << 34; piece >= size_t{2} << 20;) {
      size_t free_bytes = 0;
      size_t total_bytes = 0;
      Check(cudaMemGetInfo(&free_bytes, &total_bytes));
      void* memory = nullptr;
      if (free_bytes < spare_bytes + piece || cudaMalloc(&memory, piece) != cudaSuccess) piece /= 2;
    }
    cudaGetLastError();
  }

  void Copy(const std::string& kind, size_t bytes) {
    if (kind == "peer") {
      if (peer_ == nullptr) OpenPeer();
      return Check(cudaMemcpyPeerAsync(peer_, 1, device_, 0, bytes, stream_));
    }
    void* to = kind == "dtoh" ? host_ : other_;
    const void* from = kind == "htod" ? host_ : device_;
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  }

  void OpenPeer() {
    Check(cudaSetDevice(1));
    Check(cudaMalloc(&peer_, kBufferBytes));
    Check(cudaSetDevice(0));
    Check(cudaDeviceEnablePeerAccess(1, 0));
  }

  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t graph_ = nullptr;
  void* host_ = nullptr;
  void* device_ = nullptr;
  void* other_ = nullptr;
  void* peer_ = nullptr;
  std::map<std::string, void*> allocations_;
  Nccl nccl_;
};

}  // namespace

// With arguments, runs those as its lines and does not read stdin.
int main(int argc, char** argv) {
  Workload workload;
  const auto answer = [&workload](const std::string& line) {
    std::cout << workload.Run(line) << std::endl;
  };
  for (int i = 1; i < argc; ++i) answer(argv[i]);
  for (std::string line; argc == 1 && std::getline(std::cin, line);) answer(line);
}
