// Commands that use the stand-in NCCL. Only one thread at a time may run them.

#include "tests/fakes/job/command.h"
#include "tests/fakes/nccl/nccl.h"

namespace fakes::job {
namespace {

auto& communicators = *new std::map<uint64_t, nccl::Communicator*>;
uint64_t newest_id = 0;

void Create(const Arguments& arguments) {
  FindStream(arguments);  // NCCL starts CUDA before it loads a plugin.
  newest_id = arguments.Number(0);
  communicators[newest_id] = nccl::CreateCommunicator(
      arguments.Text("name"), newest_id, arguments.Option("rank", 0), arguments.Option("ranks", 2));
}

void Destroy(const Arguments& arguments) {
  nccl::DestroyCommunicator(communicators.at(arguments.Number(0)));
  communicators.erase(arguments.Number(0));
}

void Abort(const Arguments& arguments) {
  nccl::AbortCommunicator(communicators.at(arguments.Number(0)));
  communicators.erase(arguments.Number(0));
}

void AwaitEvents(const Arguments& /*arguments*/) {
  for (const auto& [id, communicator] : communicators) nccl::AwaitEvents(communicator);
}

void Enqueue(const char* function, const Arguments& arguments) {
  nccl::Communicator* communicator = communicators.at(arguments.Option("comm", newest_id));
  const nccl::Operation operation = {
      .function = function,
      .datatype = arguments.Text("type", "ncclFloat32"),
      .count = arguments.Number(0),
      .root_or_peer = arguments.Option("peer", arguments.Option("root", 0)),
      .duration_ns = arguments.Option<uint64_t>("ns", 20'000),
      .stream = FindStream(arguments),
      .is_symmetric = arguments.Option("symmetric", 0) != 0};
  for (uint64_t i = arguments.Number(1, 1); i > 0; --i) {
    if (operation.function == "AllToAll") {
      nccl::EnqueueAllToAll(communicator, operation);
    } else {
      nccl::Enqueue(communicator, operation);
    }
  }
}

}  // namespace

Commands NcclCommands() {
  return {
      {"comm", Create},
      {"comm-destroy", Destroy},
      {"comm-abort", Abort},
      {"comm-wait", AwaitEvents},
      {"nccl-mask", [](const Arguments&) { Reply(nccl::ActivationMask()); }},
      {"group-start", [](const Arguments&) { nccl::GroupStart(); }},
      {"group-end", [](const Arguments&) { nccl::GroupEnd(); }},
      {"allreduce", [](const Arguments& a) { Enqueue("AllReduce", a); }},
      {"allgather", [](const Arguments& a) { Enqueue("AllGather", a); }},
      {"reducescatter", [](const Arguments& a) { Enqueue("ReduceScatter", a); }},
      {"reduce", [](const Arguments& a) { Enqueue("Reduce", a); }},
      {"broadcast", [](const Arguments& a) { Enqueue("Broadcast", a); }},
      {"alltoall", [](const Arguments& a) { Enqueue("AllToAll", a); }},
      {"send", [](const Arguments& a) { Enqueue("Send", a); }},
      {"recv", [](const Arguments& a) { Enqueue("Recv", a); }},
  };
}

}  // namespace fakes::job
