// The workload's use of NCCL. It is loaded by path, so that building needs none of NCCL's files.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

// Each function returns the workload's answer.
class Nccl {
 public:
  // Rank 0 hands the communicator's id to the others through `file`.
  std::string Join(const std::string& file, int rank, int ranks) {
    const char* path = std::getenv("WORKLOAD_NCCL");
    library_ = dlopen(path != nullptr ? path : "libnccl.so.2", RTLD_NOW);
    if (library_ == nullptr) return std::string("skip ") + dlerror();
    UniqueId id{};
    if (rank == 0) {
      Call("ncclGetUniqueId", &id);
      std::ofstream(file + ".new").write(id.bytes, sizeof id);
      std::rename((file + ".new").c_str(), file.c_str());
    }
    while (!std::ifstream(file).read(id.bytes, sizeof id)) usleep(10'000);
    ranks_ = ranks;
    Call("ncclCommInitRank", &communicator_, ranks, id, rank);
    return Answer();
  }

  std::string Leave() {
    Call("ncclCommDestroy", communicator_);
    return Answer();
  }

  std::string Run(const std::string& command, void* from, void* to, size_t elements, size_t times,
                  cudaStream_t stream) {
    while (times-- > 0) {
      if (command == "allreduce") {
        Call("ncclAllReduce", from, to, elements, kFloat32, kSum, communicator_, stream);
      } else if (command == "allgather") {
        Call("ncclAllGather", from, to, elements, kFloat32, communicator_, stream);
      } else if (command == "broadcast") {
        Call("ncclBroadcast", from, to, elements, kFloat32, 0, communicator_, stream);
      } else if (command == "alltoall") {
        AllToAll(static_cast<float*>(from), static_cast<float*>(to), elements, stream);
      } else {
        return "error unknown command";
      }
    }
    return Answer();
  }

 private:
  struct UniqueId {
    char bytes[128];
  };
  static constexpr int kFloat32 = 7;
  static constexpr int kSum = 0;

  // The arguments must have the types that nccl.h gives them.
  template <typename... Arguments>
  void Call(const char* name, Arguments... arguments) {
    const int result = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name))(arguments...);
    if (result != 0 && error_.empty()) error_ = name + (" gave " + std::to_string(result));
  }

  void AllToAll(float* from, float* to, size_t elements, cudaStream_t stream) {
    Call("ncclGroupStart");
    for (int peer = 0; peer < ranks_; ++peer) {
      Call("ncclSend", from + peer * elements, elements, kFloat32, peer, communicator_, stream);
      Call("ncclRecv", to + peer * elements, elements, kFloat32, peer, communicator_, stream);
    }
    Call("ncclGroupEnd");
  }

  std::string Answer() const { return error_.empty() ? "ok" : "error " + error_; }

  void* library_ = nullptr;
  void* communicator_ = nullptr;
  int ranks_ = 0;
  std::string error_;
};
