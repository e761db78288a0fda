// All-reduce against MPI's own, from C++:  mpirun -n 2 nybble_collectives [--network] [--check]
// --network keeps nybble on MPI's messages, and --check only compares results.
#if __has_include(<mpi.h>)
#include <algorithm>
#include <cstdio>
#include <vector>

#include "nybble/mpi.h"

namespace {

using Work = std::function<void()>;

/// Seconds a call for each contender: the median over interleaved rounds.
std::vector<double> race(const std::vector<Work>& contenders, std::int64_t bytes) {
  constexpr int kRounds = 9;
  const std::int64_t calls = std::max<std::int64_t>((16 << 20) / (bytes + 4096), 2);
  std::vector<std::vector<double>> times(contenders.size());
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      contenders[i]();
      const double began = MPI_Wtime();
      for (std::int64_t call = 0; call < calls; ++call) {
        contenders[i]();
      }
      times[i].push_back((MPI_Wtime() - began) / static_cast<double>(calls));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& samples : times) {
    std::ranges::sort(samples);
    medians.push_back(samples[kRounds / 2]);
  }
  return medians;
}

bool agrees_with_mpi(nybble::Communicator& world) {
  std::vector<float> ours(100003);
  for (std::size_t i = 0; i < ours.size(); ++i) {
    ours[i] = static_cast<float>(i % 1000 * (world.rank() + 1));
  }
  std::vector<float> theirs = ours;
  const nybble::TensorView x(ours.data(), {std::ssize(ours)});
  world.all_reduce({}, x, x);
  MPI_Allreduce(MPI_IN_PLACE, theirs.data(), static_cast<int>(theirs.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  return ours == theirs;
}

void measure(nybble::Communicator& world, std::int64_t bytes) {
  const int count = static_cast<int>(bytes / 4);
  const nybble::Tensor x = nybble::Context{}.empty({count}, nybble::DType::kFloat32);
  const nybble::Tensor out = nybble::Context{}.empty({count}, nybble::DType::kFloat32);
  std::fill_n(x.as<float>(), count, 0.0F);
  const nybble::CollectiveOptions narrow{.scheme = nybble::scheme("mxfp8")};
  const std::vector<double> seconds =
      race({[&] { world.all_reduce({}, x, x); },
            [&] { MPI_Allreduce(MPI_IN_PLACE, x.data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); },
            [&] { world.all_reduce({}, x, out); },
            [&] { MPI_Allreduce(x.data, out.data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); },
            [&] { world.all_reduce({}, x, x, narrow); }, [&] { std::copy_n(x.as<float>(), count, out.as<float>()); }},
           bytes);
  if (world.rank() == 0) {
    std::printf("| %lld KiB | %.2f | %.2f | %.2fx | %.2f | %.2f | %.2fx | %.2f | %.2f |\n",
                static_cast<long long>(bytes >> 10), seconds[0] * 1e6, seconds[1] * 1e6, seconds[1] / seconds[0],
                seconds[2] * 1e6, seconds[3] * 1e6, seconds[3] / seconds[2], seconds[4] * 1e6, seconds[5] * 1e6);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const auto has = [&](std::string_view flag) { return std::find(argv, argv + argc, flag) != argv + argc; };
  nybble::Communicator world(std::make_shared<nybble::MpiNetwork>(MPI_COMM_WORLD),
                             {.shared_memory = !has("--network")});
  const bool agrees = agrees_with_mpi(world) && world.uses_shared_memory() != has("--network");
  if (agrees && !has("--check")) {
    if (world.rank() == 0) {
      std::puts(
          "| Size | in place, us | MPI | ratio | out of place, us | MPI | ratio | mxfp8, us | a local copy, us |");
      std::puts("|---|---|---|---|---|---|---|---|---|");
    }
    for (std::int64_t bytes = 1 << 10; bytes <= 64 << 20; bytes *= 4) {
      measure(world, bytes);
    }
  }
  MPI_Finalize();
  return agrees ? 0 : 1;
}
#endif
