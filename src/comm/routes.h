// The transports of one communicator, and which of them a call takes.
#pragma once

#include "comm/gpu_memory.h"
#include "comm/network_transport.h"
#include "comm/shared_memory.h"

namespace nybble::comm {

struct Route {
  const char* name;
  Context ctx;
  Transport* data;
  Transport* host;  ///< for host memory during the call; null if using it would wait for a GPU
};

/// Every choice is made by all ranks together, so they always make the same.
class Routes {
 public:
  Routes(std::shared_ptr<Network> network, const CommunicatorOptions& options);
  Routes(const std::string& address, int rank, int size, const CommunicatorOptions& options);

  [[nodiscard]] int rank() const { return host_->rank(); }
  [[nodiscard]] int size() const { return host_->size(); }
  /// Null without shared memory.
  [[nodiscard]] std::shared_ptr<Membership> membership() const { return shared_ ? shared_->membership() : nullptr; }
  [[nodiscard]] const std::string& why_not_shared() const { return why_not_shared_; }

  Route begin(const Context& ctx, const Signature& call);
  void end() noexcept;
  void give_up() const;

  /// The switch, if it is to make this all-reduce. Else null, and `why_not` says why a better route was not taken.
  SwitchMemory* switch_for(const Route& route, const Signature& call, std::string* why_not = nullptr);

 private:
  void try_shared_memory();
  Route begin_on_gpu(const Context& ctx, const Signature& call);
  std::string why_not_switch(const Route& route, const Signature& call);

  CommunicatorOptions options_;
  std::unique_ptr<NetworkTransport> network_;
  std::unique_ptr<SharedMemory> shared_;
  std::unique_ptr<PeerMemory> peers_;
  std::unique_ptr<SwitchMemory> switch_;
  Transport* host_ = nullptr;
  Transport* current_ = nullptr;
  std::string why_not_shared_ = "shared_memory is off";
  std::string why_not_peers_;
};

}  // namespace nybble::comm
