#include "tracer/nccl/transfers.h"

#include <algorithm>
#include <bit>
#include <string_view>

namespace planetrace::agent {

void RecordTransfer(const Communicator& communicator, const Transfer& transfer,
                    KernelLaunch launch) {
  RecordOperation(communicator,
                  {.function = transfer.is_send ? "Send" : "Recv",
                   .communicator_id = transfer.communicator_id,
                   .rank = transfer.rank,
                   .bytes = transfer.bytes,
                   .data_type = transfer.data_type,
                   .peer = transfer.peer},
                  launch);
}

void TransferBatch::Add(const Communicator& communicator, const Transfer& transfer,
                        KernelLaunch launch) {
  if (communicator_ == nullptr) {
    communicator_ = &communicator;
    first_ = transfer;
    launch_ = launch;
  } else {
    RecordTransfer(communicator, transfer, {});
  }
  const auto type_of = [](const Transfer& one) {
    return std::string_view(one.data_type != nullptr ? one.data_type : "");
  };
  mixes_types_ = mixes_types_ || type_of(transfer) != type_of(first_);
  (transfer.is_send ? send_peers_ : receive_peers_) |= uint64_t{1} << (transfer.peer & 63);
  if (!transfer.is_send) return;
  sends_to_itself_ = sends_to_itself_ || transfer.peer == transfer.rank;
  bytes_sent_ += transfer.bytes;
}

// A pipeline's stage talks to two neighbours at most, and never to itself. A gather or a scatter
// has many peers in one direction only.
bool TransferBatch::IsAllToAll() const {
  const int peers = std::min(std::popcount(send_peers_), std::popcount(receive_peers_));
  const int ranks = communicator_->ranks;
  return sends_to_itself_ ? peers >= 2 : ranks > 3 && peers >= std::min(ranks - 1, 63);
}

void TransferBatch::Finish() const {
  if (communicator_ == nullptr) return;
  if (!IsAllToAll()) return RecordTransfer(*communicator_, first_, launch_);
  RecordTransfer(*communicator_, first_, {});
  RecordOperation(*communicator_,
                  {.function = "AllToAll",
                   .communicator_id = first_.communicator_id,
                   .rank = first_.rank,
                   .bytes = bytes_sent_,
                   .data_type = mixes_types_ ? nullptr : first_.data_type},
                  launch_);
}

}  // namespace planetrace::agent
