// Collectives over MPI. This header is all of the support, so the library links no MPI and works with any.
//
//     nybble::Communicator world(std::make_shared<nybble::MpiNetwork>(MPI_COMM_WORLD));
#pragma once

#include <mpi.h>

#include <thread>
#include <vector>

#include "nybble/communicator.h"

namespace nybble {

/// Tensors on a GPU go through `gpu_route`, as MPI knows nothing of streams.
class MpiNetwork final : public Network {
 public:
  /// Every rank of `communicator` must call it.
  explicit MpiNetwork(MPI_Comm communicator) {
    MPI_Comm_dup(communicator, &communicator_);
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }

  ~MpiNetwork() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) {
      MPI_Comm_free(&communicator_);
    }
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void exchange(const Context& ctx, const Tensor& outbox, std::span<const Extent> sends, const Tensor& inbox,
                std::span<const Extent> receives, Seconds timeout) override {
    if (ctx.device.type != Device::Type::kCpu) {
      throw ValueError("MPI: the tensors are on ", ctx.device, ", expected cpu or a gpu_route that these GPUs have");
    }
    std::vector<Transfer> transfers;
    try {
      start(MPI_Irecv, inbox, receives, transfers);
      start(MPI_Isend, outbox, sends, transfers);
      finish(transfers, timeout);
    } catch (const CollectiveError&) {
      new std::pair(outbox, inbox);  // never freed, since MPI may use them for as long as it runs
      throw;
    }
  }

 private:
  struct Transfer {
    int peer;
    MPI_Request request;
  };

  static void check(int status, int peer) {
    if (status != MPI_SUCCESS) {
      throw CollectiveError("rank ", peer, " cannot be reached: MPI error ", status);
    }
  }

  template <class Start>
  void start(Start begin, const Tensor& box, std::span<const Extent> extents, std::vector<Transfer>& transfers) const {
    constexpr std::int64_t kLongest = 1 << 30;  // MPI counts in ints
    for (int step = 1; step < size_; ++step) {
      const int peer = (rank_ + step) % size_;
      const Extent extent = extents[peer];
      for (std::int64_t done = 0; done < extent.bytes; done += kLongest) {
        const auto bytes = static_cast<int>(std::min(kLongest, extent.bytes - done));
        transfers.push_back({peer, MPI_REQUEST_NULL});
        check(begin(box.as<std::byte>() + extent.offset + done, bytes, MPI_BYTE, peer, 0, communicator_,
                    &transfers.back().request),
              peer);
      }
    }
  }

  static void finish(std::vector<Transfer>& transfers, Seconds timeout) {
    const auto began = std::chrono::steady_clock::now();
    for (Transfer& transfer : transfers) {
      for (int done = 0;; std::this_thread::yield()) {
        check(MPI_Test(&transfer.request, &done, MPI_STATUS_IGNORE), transfer.peer);
        if (done != 0) {
          break;
        }
        if (std::chrono::steady_clock::now() - began > timeout) {
          throw CollectiveError("rank ", transfer.peer, " did not answer within ", timeout.count(), " s");
        }
      }
    }
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace nybble
